"""A sample's output is found in its batch's, in any layout, and every element counts."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from evalkit.trials.agreement import OutputChange, rounding_of


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: float


def padded(rows, side="right"):
    return pad_sequence(rows, True, 7.0 * len(rows), side)


LAYOUTS = {
    "padded": padded,
    "on the left": lambda rows: padded(rows, "left"),
    "time first": lambda rows: padded(rows).transpose(0, 1),
    "channels first": lambda rows: padded(rows).mT,
    "flattened": lambda rows: padded(rows).flatten(0, 1),
    "packed": torch.cat,
    "reordered": lambda rows: padded(rows[::-1]),
    "squeezed": lambda rows: torch.stack([it[len(it) // 2, 1] for it in rows])[:, None].squeeze(),
    "attention": lambda rows: padded([it[:, 1] for it in rows])[:, None, :].expand(-1, 2, -1),
    "a list of dicts": lambda rows: [{"boxes": it} for it in rows],
    "lists": lambda rows: [it[:, 1].tolist() for it in rows],
    "an object": lambda rows: Output(padded(rows), len(rows) / 3),
    "ids": lambda rows: (padded(rows, "left") * 1000).long()[..., 1],
    "texts": lambda rows: [str(it.sum()) for it in rows],
    "numpy": lambda rows: (padded(rows).numpy(), None),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_element_in_the_middle_is_seen_in_any_layout(layout, is_wrong):
    torch.manual_seed(0)
    rows = [torch.rand(size, 3) for size in (1, 2001, 5, 2)]
    in_the_batch = [it.clone() for it in rows]
    in_the_batch[1][1000, 1] += 0.5 * is_wrong
    change = OutputChange(in_any_order=True)
    for at, row in enumerate(rows):
        change.add_sample(layout([row]), layout(in_the_batch), at, len(rows))
    assert change.size > 1e-2 if is_wrong else change.size == 0


def test_a_class_has_to_be_in_its_own_row():
    change = OutputChange(in_any_order=True)
    change.add_sample(torch.tensor([1]), torch.tensor([0, 1]), 0, 2)
    assert change.size == 1


@pytest.mark.parametrize(
    ("first", "second", "size"),
    [
        (torch.tensor([1.0, -1e9, math.nan]), torch.tensor([1.5, -1e9, math.nan]), 0.5),
        (torch.tensor([1.0, math.nan]), torch.tensor([1.0, 2.0]), 1),
        (torch.ones(2), torch.ones(3), 1),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, 1),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse(), 0),
        (torch.ones(2).bfloat16(), torch.ones(2), 0),
    ],
)
def test_outputs_of_the_same_batch(first, second, size):
    (change := OutputChange()).add(first, second)
    assert change.size == size


@pytest.mark.parametrize("output", [object(), torch.tensor(0.5), {"loss": 0.5}])
def test_what_cannot_be_compared_is_within_no_tolerance(output):
    (change := OutputChange()).add_sample(output, output, 0, 4)
    assert not change.size <= 1


def test_the_tolerance_follows_the_type_that_the_model_computes_in():
    model, cpu = nn.Linear(1, 1), torch.device("cpu")
    with torch.autocast("cpu"):
        in_bf16 = rounding_of(model, cpu)
    assert 1e-5 < rounding_of(model, cpu) < 2e-4 < rounding_of(model.half(), cpu) < in_bf16 < 0.05
