import threading

import pytest
import torch
from helpers import (
    Ordered,
    Total,
    numbered,
)

from evalkit import AsyncEvaluator, BackgroundError, InputError
from evalkit.metrics import PerBatch


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)
        self.lock = threading.Lock()


def on(number, action):
    def hook(output):
        if int(output) == number:
            action()

    return Total(hook)


def raising(make):
    def the_faulty_line():
        raise make()

    return the_faulty_line


def feed(pool, count=5):
    for batch in numbered(count):
        pool.update(*batch)
    return pool.compute()


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("boom"),
        lambda: Unpicklable("boom", 2),
        lambda: OSError("boom" * 2**18),
    ],
)
def test_a_failure_on_the_last_batch_names_metric_batch_and_line(strategy, make):
    with AsyncEvaluator({"fine": Total(), "bad": on(4, raising(make))}, strategy=strategy) as pool:
        with pytest.raises(
            BackgroundError, match=r"(?s)'bad' failed on batch 4.*boom.*the_faulty_line"
        ) as caught:
            feed(pool)
        assert len(str(caught.value)) < 20_000
        if not isinstance(make(), Unpicklable):
            assert type(caught.value.__cause__) is type(make())
        with pytest.raises(BackgroundError):  # never a partial score
            pool.compute()
        pool.reset()
        assert feed(pool, 4) == {"fine": 6, "bad": 6}


def test_an_exit_in_a_worker_is_a_failure_like_any_other(background):
    test_a_failure_on_the_last_batch_names_metric_batch_and_line(
        background, lambda: SystemExit("boom")
    )


def test_a_failure_that_no_call_has_seen_is_raised_on_closing(background):
    with pytest.raises(BackgroundError, match="batch 0"):
        with AsyncEvaluator({"m": on(0, raising(KeyError))}, strategy=background) as pool:
            pool.update(torch.tensor(0))


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_serial_batch_gives_no_partial_score(stop):
    with AsyncEvaluator({"m": on(2, raising(stop))}, strategy="serial") as pool:
        with pytest.raises(stop):
            feed(pool)
        with pytest.raises(BackgroundError, match="interrupted half-way"):
            pool.compute()


def test_a_metric_that_holds_a_lock_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"metric 'guarded'.*_thread\.lock"):
        AsyncEvaluator({"fine": Total(), "guarded": PerBatch(lambda x: lock)}, strategy="process")


def test_a_metric_that_cannot_be_copied_can_still_be_built():
    def build():
        metric = Ordered()
        metric.tokens = (word for word in "ab")
        return {"m": metric}

    with pytest.raises(InputError, match=r"'m' cannot be copied.*generator.*function that builds"):
        AsyncEvaluator(build(), strategy="serial")
    with AsyncEvaluator(build, strategy="serial") as pool:
        assert feed(pool, 2) == {"m": [0, 1]}
