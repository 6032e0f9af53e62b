"""Large batches are shrunk before they are copied, and large tensors are sent once."""

import threading

import pytest
import torch
from torch.nn.functional import cross_entropy

from evalkit import BackgroundError, evaluate
from evalkit.metrics import Apply, Classification, Dice, Mean, PerBatch
from evalkit.report.profile import record_of


def words(count=3):
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(count, 4, 64, 2000, generator=random)
    return [(it, it[..., :2].argmax(-1) * it.argmax(-1)) for it in logits]


def for_words(shrink):
    return {
        "loss": Mean(lambda x, y: cross_entropy(x.flatten(0, 1), y.flatten()), shrink=shrink),
        "labels": Apply(lambda x, y: (x.mT, y), {"it": Classification(2000)}, shrink=shrink),
    }


def same(inputs):
    return inputs


def test_only_what_the_metrics_need_is_copied(strategy):
    result = evaluate(same, words(), for_words(True), strategy=strategy)
    assert repr(result.metrics) == repr(evaluate(same, words(), for_words(False)).metrics)
    assert record_of(result.profile).scoring.batch_bytes < 10_000 and result.samples == 12


def test_built_ins_shrink_by_themselves_unless_another_metric_needs_the_scores():
    batches = [(x.mT[:, :1500].contiguous(), y % 1500) for x, y in words()]
    metrics = {"a": Classification(1500), "b": Dice(1500)}
    for more, is_small in (({}, True), ({"c": Classification(1500, top_k=[2])}, False)):
        result = evaluate(same, batches, metrics | more, strategy="thread", workers=1)
        assert repr(result.metrics) == repr(evaluate(same, batches, metrics | more).metrics)
        assert (record_of(result.profile).scoring.batch_bytes < 10_000) == is_small


def test_a_metrics_own_shrink_runs_on_the_calling_thread_and_errors_keep_their_form():
    class Largest(PerBatch):
        def shrink(self, output, target):
            return output.max(), threading.current_thread().name

    metrics = {"it": Largest(lambda value, thread: (float(value.max()), thread))}
    found = evaluate(same, words(1), metrics, strategy="thread").metrics["it"]
    assert found == [(words(1)[0][0].max(), "MainThread")]
    with pytest.raises(BackgroundError, match="'it' failed on batch 0"):
        evaluate(same, words(1), {"it": Classification(7)}, strategy="thread")
