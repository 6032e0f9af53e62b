"""What a loader's batches depend on, and whether loading them does anything else."""

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from evalkit.base.random_state import Draws
from evalkit.batches.fingerprints import digest
from evalkit.batches.packing import pack
from evalkit.changes.reach import reachable
from evalkit.data.loaders import double_of
from evalkit.data.reading import in_workers
from evalkit.data.rebuilding import role_of
from evalkit.trials import effects
from evalkit.trials.faster.snapshot import Snapshot

RANDOM = "Loading draws random numbers."
WRITES = "Loading prints, writes or sends something."
_MOST_THINGS = 250_000  # that a dataset may hold


class Refused(Exception):
    """The batches cannot be kept. The message says why."""


def plan_of(loader: Any) -> list[Any]:
    draws = Draws()
    plan = list(double_of(getattr(loader, role_of(loader))))
    if draws.have_moved():
        draws.restore()
        raise Refused("Its order is random.")
    return plan


def state_of(loader: Any) -> bytes:
    """Of its plan, its dataset, their code and the files that they name."""
    packed, seen = pack([loader.dataset, loader.collate_fn, plan_of(loader)]), dict[int, Any]()
    roots = [loader.dataset, loader.worker_init_fn, *filter(callable, packed.leaves)]
    if len(things := [it.thing for root in roots for it in reachable(root, seen)]) > _MOST_THINGS:
        raise Refused("The dataset holds too many objects to watch.")
    snapshot, most = Snapshot(things), 4 * len(loader.dataset) + 1000
    files = list(itertools.islice(_files_in(snapshot.values), most + 1))
    if len(files) > most:
        raise Refused("The dataset names a folder with too many files to watch.")
    facts = [packed.skeleton, repr(files), snapshot.signature, snapshot.contents()]
    return digest([*facts, *packed.arrays])


def counters_of(loader: Any) -> list[Any]:
    """The numbers that its samplers hold."""
    own = (getattr(it, "__dict__", {}) for it in (loader.sampler, loader.batch_sampler))
    return [it for each in own for it in each.items() if type(it[1]) is int]


def _files_in(values: list[Any]) -> Iterator[tuple[str, int, int]]:
    """Those that are named, and those in the folders that are."""
    paths = (os.fspath(it) for it in values if isinstance(it, str | os.PathLike))
    names = {it for it in paths if type(it) is str and len(it) < 1024 and it.strip("./")}
    left = sorted(names)
    while left:
        with contextlib.suppress(OSError, ValueError):
            facts = os.stat(name := left.pop())
            yield name, facts.st_size, facts.st_mtime_ns
            if stat.S_ISDIR(facts.st_mode):
                left += sorted({os.path.join(name, it) for it in os.listdir(name)} - names)


def have_changed(files: set[str], since: int) -> bool:
    """Whether a file of the same kind as one of these, and beside it, is newer than that."""
    kinds = {(os.path.dirname(os.path.abspath(it)), os.path.splitext(it)[1]) for it in files}
    return any(
        max((facts := it.stat()).st_mtime_ns, facts.st_ctime_ns) >= since
        for folder, ending in kinds
        for it in list(os.scandir(folder))
        if it.name.endswith(ending) and it.is_file()
    )


class Loaded(NamedTuple):
    batch: Any
    files: set[str]  # that it read
    fault: str = ""


def loaded_again(loader: Any, entries: list[Any]) -> list[Loaded]:
    """Those entries of its plan, where it would load them. They stop before any effect."""
    read = functools.partial(_load, loader.collate_fn, loader.batch_sampler is not None)
    if not loader.num_workers:
        return [read(loader.dataset, it) for it in entries]
    workers = min(loader.num_workers, len(entries))
    return list(in_workers(read, entries, loader.dataset, loader, workers))


def _load(collate: Any, has_batches: bool, dataset: Any, entry: Any) -> Loaded:
    plan: Any = (
        {"batch_sampler": [entry]} if has_batches else {"sampler": [entry], "batch_size": None}
    )
    batches = iter(DataLoader(dataset, collate_fn=collate, generator=torch.Generator(), **plan))
    draws, files = Draws(), set[str]()
    try:
        with effects.noting(effects.stop, files), effects.watched():
            batch = next(batches)
    except effects.HasEffects:
        return Loaded(None, files, WRITES)
    return Loaded(batch, files, RANDOM if draws.have_moved() else "")
