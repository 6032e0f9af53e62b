"""Gives a loader's batches again in later passes, where loading is slow and gives the same ones.

Before kept batches are used, the dataset, its code and its files must be unchanged, and up to two
batches are loaded again and compared. A loader with workers must first give a whole second pass
alike. The loader still draws its seed, so that training's random numbers stay the same.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from evalkit.base import clock, torch_private
from evalkit.base.random_state import Draws
from evalkit.batches.fingerprints import digest
from evalkit.batches.packing import is_plain, pack, pack_to_compare
from evalkit.changes.change import Alters, Change
from evalkit.data import rebuilding
from evalkit.trials import effects
from evalkit.trials.faster import loading
from evalkit.trials.faster.ledger import Entry, Ledger
from evalkit.trials.faster.loading import Refused
from evalkit.trials.faster.snapshot import storages_of
from evalkit.trials.faster.spares import Spare, has_extras

Load = Callable[[], Any]

_SLOW = 0.1  # of a pass, for which the loop waits
_DEAREST = 0.1  # of a pass, that keeping may cost
_CHECKED = 2  # batches, before each pass
_CHANGED = "The dataset, its files or the loader changed between passes."


class KeepBatches(Change):
    name, alters, kind_of_finding = "keep_batches", Alters.TIMING, "starved"

    def for_good(self, device: str) -> str:
        return (
            "Prepare the samples once, and give the loader [dataset[i] for i in "
            "range(len(dataset))]. Move any slow work of its collate_fn there too."
        )


class _Hopeless(Refused):
    """Any other gets a second chance, as a first pass may fill a cache."""


class Keeper:
    """For one dataset. Workers' random numbers cannot be seen, so their second pass is compared."""

    def __init__(self, dataset: Any, ledger: Ledger) -> None:
        self.dataset, self._ledger = dataset, ledger  # so that its id stays its own
        self._entry = ledger.entry(object(), type(dataset).__name__, KeepBatches)
        self._batches: list[Spare] = []
        self._state, self._files, self._since = b"", set[str](), 0  # when they were loaded
        self._passes = self._turn = self._strikes = 0  # whole ones, that gave these batches
        self._recording: object = None  # a token of the pass that is being recorded
        self._count, self._began, self._waiting, self._cost = 0, 0.0, 0.0, 0.0  # of that pass
        self._counters: list[Any] = []  # of its samplers, as that pass began
        self._workers: object = None  # that gave the last whole pass
        self.is_off = False

    def replay(self, loader: Any, start: Callable[[Any], Any]) -> "Replay | None":
        """The checks come first, so a batch that is not the loader's is never handed over."""
        if self._passes < 1 + bool(loader.num_workers) or _workers_of(loader) != self._workers:
            return None
        draws = Draws()
        with self._trying():
            try:
                self._check(loader)
            finally:
                draws.restore()
        if not self._passes:
            return None
        if not loader.persistent_workers:  # so that it draws its seed
            start(rebuilding.loading(loader, [], num_workers=0, timeout=0, pin_memory=False))
        self._entry.keep(KeepBatches(True), "cpu")
        return Replay(self._batches, self._entry, self._waiting / len(self._batches))

    def _check(self, loader: Any) -> None:
        if loading.state_of(loader) != self._state:
            raise Refused(_CHANGED)
        plan, first, self._turn = loading.plan_of(loader), self._turn, self._turn + _CHECKED
        places = [(first + it) % len(plan) for it in range(min(_CHECKED, len(plan) // 4 or 1))]
        for at, it in zip(
            places, loading.loaded_again(loader, [plan[at] for at in places]), strict=True
        ):
            if it.fault:
                raise _Hopeless(it.fault)
            self._compare(at, it.batch)
            self._files |= it.files
        if loading.have_changed(self._files, self._since):
            raise Refused(_CHANGED)

    def _compare(self, at: int, batch: Any) -> None:
        self._entry.checks += 1
        if _content([batch]) != _content([self._batches[at].copy()]):
            raise _Hopeless("Loading gave other batches.")

    def recorder(self, loader: Any) -> Callable[[Load], Any]:
        """Stands in for each fetch of a pass. A pass that it gives up on goes on as usual."""
        if not self._passes:
            self.clear()
            self._since = time.time_ns()
        self._count, self._began, self._waiting, self._cost = 0, clock.now(), 0.0, 0.0
        self._recording = mine = object()
        self._counters = loading.counters_of(loader)
        return lambda load: self._fetch(loader, load) if self._recording is mine else load()

    def _fetch(self, loader: Any, load: Load) -> Any:
        draws, wrote, began = Draws(), list[None](), clock.now()
        with effects.noting(lambda: wrote.append(None), self._files):
            batch = load()
        self._waiting += (loaded := clock.now()) - began
        with self._trying():
            if wrote or draws.have_moved():
                raise Refused(loading.WRITES if wrote else loading.RANDOM)
            self._take(loader, batch)
            self._count += 1
            self._cost += clock.now() - loaded if self._count > 1 else 0.0
            if self._count == len(loader):  # a framework may stop here
                self._end(loader, loaded - self._began)
            elif self._count > 4 and self._cost > _DEAREST * (loaded - self._began):
                raise _Hopeless("")
        return batch

    def _take(self, loader: Any, batch: Any) -> None:
        if not self._count:
            state, self._state = self._state, loading.state_of(loader)
            if self._passes and state != self._state:
                raise Refused(_CHANGED)
        if self._passes:
            self._compare(self._count, batch)
            return
        packed = pack([batch])
        if packed.nbytes * (len(loader) - self._count) > self._ledger.room:
            raise _Hopeless("Its batches do not fit in a tenth of the free memory.")
        is_simple = all(is_plain(it) and getattr(it, "is_cpu", True) for it in packed.arrays)
        if not is_simple or has_extras(batch):
            raise _Hopeless("Its batches are not plain arrays on the host.")
        storages, spare = list(storages_of(packed.arrays)), Spare(packed)
        if len(set(storages)) < len(storages) or spare.is_scattered:
            raise _Hopeless("A batch's arrays share memory, or are views of far larger ones.")
        self._ledger.room -= packed.nbytes
        self._batches.append(spare)

    def _end(self, loader: Any, seconds: float) -> None:
        if self._waiting < _SLOW * seconds:
            raise _Hopeless("")
        if loading.state_of(loader) != self._state:
            raise Refused("The dataset changes as it is read.")
        if loading.counters_of(loader) != self._counters:
            raise _Hopeless("Its sampler counts its passes.")
        self._passes, self._recording = self._passes + 1, None
        self._workers = _workers_of(loader)

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        began = clock.now()
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, Refused)
            self._entry.refuse(str(error) if is_ours else f"It raised {type(error).__name__}.")
            self._strikes += 1
            self.is_off = self._strikes > 1 or isinstance(error, _Hopeless)
            self.clear()
        self._ledger.cost += (took := clock.now() - began)
        self._ledger.seconds += took

    def clear(self) -> None:
        self._ledger.room += sum(it.nbytes for it in self._batches)
        self._batches, self._files, self._passes, self._recording = [], set(), 0, None


class Replay:
    def __init__(self, batches: list[Spare], entry: Entry, each: float) -> None:
        self._batches, self._left, self._entry, self._each = batches, iter(batches), entry, each
        self.on_fetch: Callable[[Any, Load], Any] = lambda _, load: load()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> "Replay":
        return self

    def __next__(self) -> Any:
        return self.on_fetch(self, self._copy)

    def _copy(self) -> Any:
        began, batch = clock.now(), next(self._left).copy()
        self._entry.calls += 1
        self._entry.seconds += self._each - (clock.now() - began)
        return batch


def _workers_of(loader: Any) -> object:
    """Workers that persist have their own dataset, and draw a seed only as they start."""
    if not loader.persistent_workers:
        return None
    iterator = torch_private.persistent_iterator(loader)
    return object() if iterator is None else weakref.ref(iterator)


def _content(value: Any) -> bytes:
    packed = pack_to_compare(value)
    return digest([packed.skeleton, *packed.arrays])
