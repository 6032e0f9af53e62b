import pickle
import threading

import pytest
import torch
from pytest import approx

import evalkit
from evalkit import profiling, timed
from evalkit.timing import track


def spent(profile):
    return {
        phase: round(seconds, 6) for phase, seconds in profile.seconds.items() if seconds > 1e-9
    }


def test_set_up_ranks_first_and_the_rows_sum_to_wall(clock):
    with profiling(auto=False) as profile:
        with timed.scorer_init:
            clock.pass_(0.5)
        for _ in timed.batches(range(5)):
            with timed.predict:
                clock.pass_(0.008)
            clock.pass_(0.002)
    assert spent(profile) == {"scorer-init": 0.5, "predict": 0.04, "unaccounted": 0.01}
    assert sum(profile.seconds.values()) == approx(profile.wall) == 0.55
    assert profile.summary().index[0] == "scorer-init"
    assert profile.findings[0].kind == "setup"
    assert profile.stages == approx({"before": 0.5, "in": 0.05, "after": 0, "training": 0})


def test_a_nested_phase_is_taken_out_of_its_parent(clock):
    with profiling(auto=False) as profile, timed.predict:
        clock.pass_(1)
        with timed.phase("decode"):
            clock.pass_(2)
    assert spent(profile) == {"predict": 1, "decode": 2}
    assert profile.spans()[["depth", "end"]].values.tolist() == [[0, 3], [1, 3]]


def test_recursion_is_counted_once(clock):
    @timed.truth
    def descend(depth):
        clock.pass_(1)
        return descend(depth - 1) + 1 if depth else 0

    with profiling(auto=False) as profile:
        assert descend(3) == 3
    assert spent(profile) == {"truth": 4}


def test_a_wrapped_generator_is_timed_only_while_it_runs(clock):
    @timed.truth
    def echo():
        clock.pass_(1)
        try:
            yield (yield "first")
        except KeyError:
            clock.pass_(1)
            yield "caught"

    with profiling(auto=False) as profile:
        generator = echo()
        assert next(generator) == "first"
        clock.pass_(10)
        assert generator.send("sent") == "sent"
        assert generator.throw(KeyError()) == "caught"
    assert spent(profile) == {"truth": 2, "unaccounted": 10}


def test_a_block_that_a_generator_closes_out_of_turn_is_counted_once(clock):
    def source():
        with timed.truth:
            clock.pass_(1)
            yield

    with profiling(auto=False) as profile:
        generator = source()
        next(generator)
        with timed.predict:
            clock.pass_(2)
            generator.close()
            clock.pass_(4)
    assert spent(profile) == {"truth": 1, "predict": 6}


def test_another_thread_has_its_own_lane(clock):
    with profiling(auto=False) as profile, timed.predict:
        thread = threading.Thread(target=timed.accumulate(clock.pass_), args=(3,), name="helper")
        thread.start()
        thread.join()
    assert spent(profile) == {"predict": 3}
    lanes = profile.spans().set_index("lane")
    assert lanes.loc["helper", ["phase", "seconds"]].tolist() == ["accumulate", 3]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_passes_through_and_the_profile_is_usable(clock, error):
    with pytest.raises(error), profiling(auto=False) as profile:
        timed.predict.__enter__()  # interrupted before its block could close it
        clock.pass_(2)
        raise error
    assert spent(profile) == {"predict": 2}
    assert f"until {error.__name__} ended it" in str(profile)


def test_nested_profiles_both_see_the_phase(clock):
    with profiling(auto=False) as outer, timed.phase("epoch"):
        clock.pass_(1)
        with profiling(auto=False) as inner, timed.predict:
            clock.pass_(2)
    assert (spent(outer), spent(inner)) == ({"epoch": 1, "predict": 2}, {"predict": 2})


def test_warm_up_is_kept_apart(clock):
    with profiling(auto=False) as profile:
        for seconds in (3, 1, 1, 1):
            timed.predict(clock.pass_)(seconds)
    assert profile.summary().loc["predict", ["warm_up", "per_call"]].tolist() == [2, 1]


def test_folding_bounds_the_spans_and_keeps_the_totals(clock, monkeypatch):
    monkeypatch.setattr(track, "MAX_SPANS", 3000)
    with profiling(auto=False) as profile:
        for step in range(20_000):
            with timed.predict:
                clock.pass_(5 if step == 7000 else 0.001)
    assert len(profile.spans()) <= 3000
    assert profile.spans().seconds.max() == 5
    assert profile.summary().loc["predict", ["calls", "seconds"]].tolist() == [
        20_000,
        approx(24.999),
    ]
    assert "shortest spans are in the totals" in " ".join(str(profile).split())


def test_outside_a_profile_phases_only_pass_through():
    wrapped = timed.predict(torch.nn.Identity())
    assert wrapped(3) == 3
    assert (list(timed.batches("ab")), len(timed.batches("ab"))) == (["a", "b"], 2)
    assert not hasattr(timed.batches(iter("ab")), "__len__")
    assert pickle.loads(pickle.dumps(timed.phase("x"))).code == timed.phase("x").code


def test_phases_show_in_torch_profiler():
    with profiling(auto=False):
        for _ in range(3):  # brief spans are otherwise not probed
            timed.predict(int)()
        with torch.profiler.profile() as theirs:
            timed.predict(int)()
    assert "predict" in {event.name for event in theirs.events()}


def test_misuse_says_what_to_do():
    with pytest.raises(evalkit.InputError, match="without calling it"):
        timed.predict(torch.ones(1))
    with pytest.raises(evalkit.InputError, match="needs a name"):
        timed.phase("unaccounted")
    with profiling() as profile, pytest.raises(evalkit.InputError, match="after the `with` block"):
        _ = profile.wall
