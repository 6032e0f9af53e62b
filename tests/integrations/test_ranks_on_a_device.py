"""Rank 0 moves the other ranks' batches to its device. The CPU stands in for one."""

import torch

import evalkit
from evalkit.batches import transfer
from evalkit.pool.ranks import rank_zero


class InOrder:
    def reset(self):
        self.seen = []

    def update(self, values):
        self.seen += values.tolist()

    def compute(self):
        return self.seen


def score(rank):
    moved, move = [], rank_zero.move_array
    transfer.accelerator = lambda: torch.device("cpu")
    transfer.off_host = lambda packed: packed.arrays
    rank_zero.move_array = lambda array, device: moved.append(device) or move(array, device)
    with evalkit.AsyncEvaluator({"seen": InOrder()}, strategy="gpu", distributed=True) as pool:
        for step in range(2):
            pool.update(torch.tensor([2 * step + rank.index]))
        return pool.compute()["seen"], len(moved)


def test_a_metric_without_merge_gets_every_ranks_batches_on_the_device():
    (seen, moves), _ = evalkit.launch(score, devices=["cpu"] * 2)
    assert seen == [0, 1, 2, 3] and moves >= 2
