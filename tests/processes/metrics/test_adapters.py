import pytest
import torch
import torch.distributed as dist
from ignite import metrics as ignite
from monai import metrics as monai
from torcheval import metrics as torcheval
from torchmetrics import classification as tmc

import evalkit
from evalkit.metrics import Apply

pytestmark = pytest.mark.filterwarnings("ignore")
GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [(torch.randn(n, 3, generator=GENERATOR), torch.arange(n) % 3) for n in (9, 4, 7, 3, 5)]


def assert_same(scores, expected):
    torch.testing.assert_close(scores, expected, check_dtype=False)


def masks(output, target):
    hot = torch.nn.functional.one_hot
    return hot(output.argmax(1), 3).T[None, :, :, None], hot(target, 3).T[None, :, :, None]


def test_no_library_syncs_across_ranks_by_itself():
    def metrics():
        return {
            "torchmetrics": tmc.MulticlassAccuracy(3),
            "list state": tmc.MulticlassAUROC(3),
            "torcheval": torcheval.MulticlassAccuracy(),
            "ignite": ignite.Accuracy() + ignite.EpochMetric(lambda a, b: float(a[0, 0])),
            "monai": Apply(masks, monai.DiceMetric(reduction="none")),
        }

    def job(rank):
        alone = evalkit.evaluate(torch.clone, BATCHES, metrics).metrics if rank.index == 1 else None
        together = evalkit.evaluate(
            torch.clone, BATCHES, metrics, distributed=True, strategy="thread"
        )
        dist.barrier()
        return alone, together.metrics

    expected = evalkit.evaluate(torch.clone, BATCHES, metrics).metrics
    (_, first), (alone, second) = evalkit.launch(job, devices=["cpu"] * 2)
    for scores in (first, alone, second):
        assert_same(scores, expected)
