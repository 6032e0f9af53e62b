"""Public codebases, run unedited on small made-up inputs. Most models have random weights."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

import evalkit


class Case(NamedTuple):
    run: Callable[[], Any]
    fixes: dict[str, Callable[[], Any]]  # the same validation after a fix, by the kind of finding
    timers: dict[str, list[tuple[Any, str]]]  # by phase: the attributes whose calls make it up
    # By kind: the library's own argument or attribute that makes the fix, where there is one.
    options: Mapping[str, str] = MappingProxyType({})


FETCH = [(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")]


def in_bf16(run):
    return evalkit.autocast("bf16")(run)
