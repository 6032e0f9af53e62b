import itertools
import logging
import queue
import random
import threading

import pytest
import torch

import evalkit
from evalkit import InputError, prefetch


class Endless:
    def __init__(self, item=lambda number: number):
        self.item, self.made, self.closed = item, 0, 0

    def __iter__(self):
        try:
            for number in itertools.count():
                self.made += 1
                yield self.item(number)
        finally:
            self.closed += 1


def by_break(source):
    for _ in prefetch(source, queue_size=1):
        break


def by_raising(source):
    with pytest.raises(KeyError), prefetch(source, queue_size=1) as batches:
        for _ in batches:
            raise KeyError


def by_dropping(source):
    next(iter(prefetch(iter(source), queue_size=1)))


@pytest.mark.parametrize("leave", [by_break, by_raising, by_dropping])
def test_however_the_consumer_leaves_the_thread_ends_and_the_source_is_closed(leave):
    source, threads = Endless(), threading.active_count()
    for _ in range(50):
        leave(source)
    assert (threading.active_count(), source.closed) == (threads, 50)


@pytest.mark.parametrize("error", [ValueError, SystemExit, KeyboardInterrupt])
def test_the_sources_error_comes_after_its_items(error):
    def source():
        yield from (0, 1, None)
        raise error("from the source")

    seen = []
    with pytest.raises(error, match="from the source"):
        seen.extend(prefetch(source(), queue_size=8))
    assert seen == [0, 1, None]


def test_after_a_break_a_list_starts_afresh_and_an_iterator_goes_on():
    for source, rest in ((range(9), range(9)), (iter(range(9)), range(1, 9))):
        with prefetch(source) as batches:
            assert next(iter(batches)) == 0
            assert list(batches) == list(rest)
    assert len(prefetch(range(9))) == 9 and not hasattr(prefetch(iter([])), "__len__")


def test_a_stopped_pass_is_never_a_quietly_shorter_one():
    batches = prefetch(iter(range(9)))
    next(iter(batches))
    with pytest.raises(InputError, match="stopped before its end"):
        list(batches)


@pytest.mark.parametrize("size", [(10,), 0, -1, 2.5, True])
def test_a_bad_queue_size_is_refused_at_once(size):
    with pytest.raises(InputError, match="queue_size"):
        prefetch([], queue_size=size)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_the_producer_has_the_callers_grad_mode(mode):
    def modes(_=None):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert list(prefetch(map(modes, [0]))) == [modes()]


def test_nested_batches_arrive_on_the_device():
    (batch,) = prefetch([{"x": (torch.ones(2), "name")}], device="meta")
    assert batch["x"][0].is_meta and batch["x"][1] == "name"
    with pytest.raises(InputError, match="This machine has: cpu"):
        prefetch([], device="cuda:99")


def test_it_reports_to_stats_logging_and_the_profile(caplog):
    batches = prefetch([(torch.ones(4, 2), torch.ones(4))] * 5)
    with caplog.at_level(logging.INFO, "evalkit.feeding"), evalkit.profiling() as profile:
        list(batches)
    assert (batches.stats.batches, batches.stats.samples, len(batches.stats.depth)) == (5, 20, 6)
    assert batches.stats.samples_per_second > 0 and "5 batches" in caplog.text
    assert "data" in set(profile.spans().query("lane == 'prefetch'").phase)
    assert "for the loop, and the loop waited" in " ".join(str(profile).split())


def test_replay_loads_one_batch():
    source = Endless()
    assert evalkit.replay(source, times=3) == [0, 0, 0] and source.made == 1
    assert evalkit.replay(range(5, 9)) == [5] * 4
    with pytest.raises(InputError, match="times="):
        evalkit.replay(source)


@pytest.mark.parametrize("kind", ["prefetch", "workers"])
def test_stops_errors_and_interrupts_at_random_points(kind, monkeypatch):
    class Interrupting(queue.SimpleQueue):
        """Ctrl-C just after the consumer has taken an item, and before it has sent its receipt."""

        def get(self, *args, **kwargs):
            item = super().get(*args, **kwargs)
            if threading.current_thread() is threading.main_thread() and rng.random() < 0.01:
                raise KeyboardInterrupt
            return item

    monkeypatch.setattr(queue, "SimpleQueue", Interrupting)
    rng, threads, endings = random.Random(0), threading.active_count(), set()
    for _ in range(300):
        length, fails_at, stops_at, size = (rng.randrange(1, limit) for limit in (30, 60, 60, 4))

        def fetch(number, length=length, fails_at=fails_at):
            return None if number >= length else 1 // (number != fails_at) * number

        source = (
            prefetch(map(fetch, range(length)), size)
            if kind == "prefetch"
            else evalkit.DataWorkers(fetch, size)
        )
        seen, expected = [], min(length, fails_at, stops_at)
        try:
            with source:
                seen.extend(itertools.islice(source, stops_at))
            assert len(seen) == min(length, stops_at)
            endings.add("clean")
        except (ZeroDivisionError, KeyboardInterrupt) as error:
            expected = len(seen) if isinstance(error, KeyboardInterrupt) else fails_at
            endings.add(type(error))
        assert seen == list(range(expected)) and threading.active_count() == threads
    assert len(endings) == 3


def test_a_loader_that_is_its_own_iterator_gives_every_epoch():
    class Rewinds:
        def __iter__(self):
            self.items = iter([1, 2])
            return self

        def __next__(self):
            return next(self.items)

    batches = prefetch(Rewinds())
    assert list(batches) == list(batches) == [1, 2]


def test_a_source_may_refill_one_buffer():
    def refilled():
        batch = {"x": torch.zeros(2), "ids": [], "weight": weight}
        for number in range(6):
            batch["x"].fill_(number)
            batch["ids"][:] = [number]
            yield batch

    weight = torch.ones(1, requires_grad=True)
    batches = list(prefetch(refilled()))
    assert [(int(it["x"][0]), it["ids"]) for it in batches] == [(n, [n]) for n in range(6)]
    assert batches[0]["weight"] is weight
