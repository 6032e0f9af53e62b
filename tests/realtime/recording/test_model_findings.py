"""Each finding about the model, its metrics and its memory, with its cause and without."""

import linecache
import sys
import time

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader
from unit.recording.test_model_findings import Encoder, findings

from evalkit import profiling

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("size", [2, 200])
def test_small_batches_are_not_called_starved(size):
    model, loader = nn.Linear(4, 2), DataLoader(torch.ones(12_000, 4), size)
    found = findings(lambda: [model(inputs) for inputs in loader])
    assert ("small-batches" in found) == (size == 2)
    assert size > 2 or (next(iter(found)), "starved" in found) == ("small-batches", False)


class Hungry(nn.Module):
    """Spends 0.4 s of CPU time on a block of memory, which is new each time or not."""

    def __init__(self, fresh):
        super().__init__()
        self.fresh, self.block = fresh, nn.Parameter(torch.zeros(1 << 16))

    def forward(self, inputs):
        until = time.thread_time() + 0.4
        while time.thread_time() < until:
            torch.ones(1 << 24) if self.fresh else self.block.sin()
        return inputs


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on glibc's allocator")
@pytest.mark.parametrize("fresh", [True, False])
def test_large_batches_that_keep_asking_the_system_for_memory(fresh):
    model, _held = Hungry(fresh), torch.ones(1 << 28)
    with profiling() as profile, torch.no_grad():
        for inputs in DataLoader(torch.ones(256, 4), 64):
            model(inputs)
    assert ("Use smaller batches, such as batch_size=8, and check" in profile.verdict) == fresh
    assert fresh or "stay serial" not in profile.verdict


def test_pycocotools_has_a_faster_twin():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    box = {"category_id": 1, "bbox": [0, 0, 9, 9], "area": 81, "iscrowd": 0, "score": 0.5}
    boxes = [{**box, "id": n + 1, "image_id": n % 100} for n in range(1500)]
    images = [{"id": n} for n in range(100)]
    truth.dataset = {"images": images, "categories": [{"id": 1}], "annotations": boxes}
    truth.createIndex()

    def validate():
        [model(ids) for ids in torch.ones(3, 9).long()]
        for _ in range(300):  # `evaluate` lets go of the GIL so briefly that it may get no sample
            truth.createIndex()
        COCOeval(truth, truth, "bbox").evaluate()

    model = Encoder()
    assert "faster_coco_eval" in next(iter(findings(validate).values())).fix


class Wide(nn.Module):
    """Its output is so large that the allocator cannot put it in memory that was freed."""

    def forward(self, inputs):
        time.sleep(0.02)
        return torch.ones(10_000, 1000)


@pytest.mark.parametrize("keeps", [True, False])
def test_a_loop_that_keeps_its_logits(keeps):
    def validate():
        kept = []
        for inputs in DataLoader(range(16)):
            logits = model(inputs)
            kept.append(logits if keeps else logits.argmax())

    model = Wide()
    growth = findings(validate).get("memory-growth")
    assert (growth is not None) == keeps
    if keeps:
        assert growth.evidence["megabytes_per_batch"] == approx(40, rel=0.1)
        assert linecache.getline(growth.file, growth.line).strip().startswith("kept.append(")


def test_what_a_first_call_loads_is_no_growth():
    model, loaded = torch.nn.Linear(1, 1), []

    def load(*_):
        while len(loaded) < 20:
            loaded.append(torch.ones(2**23)), time.sleep(0.02)

    model.register_forward_pre_hook(load)
    with profiling() as profile, torch.no_grad():
        for inputs in DataLoader(torch.ones(40, 1)):
            model(inputs)
    assert "memory-growth" not in [it.kind for it in profile.findings]


@pytest.mark.parametrize("left_by_training", [0, 1 << 28])
def test_after_running_out_of_memory_the_growth_comes_first(left_by_training):
    def validate():
        kept = []
        for inputs in DataLoader(range(1000)):
            kept.append(model(inputs)), time.sleep(0.02)
            garbage.clear()
            if len(kept) == 12:
                torch.empty(2**50)

    model, garbage = Wide(), [torch.ones(left_by_training)]
    with pytest.raises(RuntimeError), profiling() as profile, torch.no_grad():
        validate()
    first = profile.findings[0]
    assert (first.kind, first.evidence["variable"]) == ("memory-growth", "kept")
    assert first.evidence["megabytes_at_end"] > 30_000
    assert "12 of 1,000 batches" in profile.verdict
