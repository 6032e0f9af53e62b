import pytest
import torch
import torch.distributed as dist
from helpers import BIG

from evalkit import InputError, launch
from evalkit.distributed.launcher import backend_for


def summed(rank):
    value = torch.full((BIG,), rank.index + 1)
    dist.all_reduce(value)
    return rank.index, rank.world_size, str(rank.device), int(value[0])


@pytest.mark.parametrize("devices", [["cuda:99"], ["cpu", "gpu"], [], 2])
def test_a_device_that_is_not_there_lists_those_that_are(devices):
    with pytest.raises(InputError, match="This machine has: cpu"):
        launch(summed, devices=devices)


def test_nccl_is_for_ranks_with_a_gpu_each(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    groups = (["cuda:0", "cuda:1"], ["cuda:0", "cuda:0"], ["cuda:0", "cpu"])
    assert ["nccl" in backend_for(list(map(torch.device, names))) for names in groups] == [
        True,
        False,
        False,
    ]
