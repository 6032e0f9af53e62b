"""Gives a loader's batches again in later passes, where loading is slow and gives the same ones."""

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

import torch

from evalkit.base import clock
from evalkit.batches.fingerprints import digest
from evalkit.batches.packing import Packed, copy_array, is_plain, pack
from evalkit.changes.change import Alters, Change
from evalkit.changes.reach import reachable
from evalkit.data.loaders import double_of
from evalkit.data.rebuilding import loading, role_of
from evalkit.trials.faster.ledger import Entry, Ledger
from evalkit.trials.faster.snapshot import Draws, Snapshot

_SLOW = 0.1  # of a pass, for which the loop waits
_DEAREST = 0.1  # of the waiting, that keeping may cost
_MOST_THINGS = 250_000  # that a dataset may hold
_CHECKED = 2  # batches, before each pass


class KeepBatches(Change):
    name, alters, kind_of_finding = "keep_batches", Alters.TIMING, "starved"

    def for_good(self, device: str) -> str:
        return "Load the batches once, with list(loader)."


class _Refused(Exception):
    pass


class Keeper:
    """For one dataset. Workers' random numbers cannot be seen, so their second pass is compared."""

    def __init__(self, dataset: Any, ledger: Ledger) -> None:
        self.dataset, self._ledger = dataset, ledger  # so that its id stays its own
        self._entry: Entry = ledger.entry(object(), type(dataset).__name__, KeepBatches)
        self._batches: list[Packed] = []
        self._state, self._is_ready, self._is_whole = b"", False, False
        self._waiting = 0.0  # seconds, in a plain pass
        self._turn = self._strikes = 0
        self.is_off = False

    def replay(self, loader: Any, start: Callable[[Any], Any]) -> "Replay | None":
        """The checks come first, so a batch that is not the loader's is never handed over."""
        if not self._is_ready:
            return None
        began, draws = clock.now(), Draws()
        generator = loader.generator and loader.generator.get_state()
        try:
            if _state_of(loader) != self._state:
                raise _Refused("The dataset, its files or the loader changed between passes.")
            self._spot_check(loader, start)
        except Exception as error:
            draws.restore()
            if generator is not None:
                loader.generator.set_state(generator)
            self._refuse(error)
            return None
        finally:
            self._charge(clock.now() - began)
        self._entry.keep(KeepBatches(True), "cpu")
        return Replay(self._batches, self._entry, self._ledger, self._waiting / len(self._batches))

    def _spot_check(self, loader: Any, start: Callable[[Any], Any]) -> None:
        """Starting it also draws the seed that the loader would have drawn."""
        plan, first = _plan_of(loader), self._turn * _CHECKED
        places = [(first + it) % len(plan) for it in range(min(_CHECKED, len(plan) // 4 or 1))]
        own = {"generator": torch.Generator()} if loader.persistent_workers else {}
        workers = min(loader.num_workers, len(places))
        batches = start(loading(loader, [plan[at] for at in places], num_workers=workers, **own))
        draws, self._turn = Draws(), self._turn + 1
        for at, batch in zip(places, batches, strict=True):
            self._compare(at, batch)
        if draws.have_moved():
            raise _Refused("Loading draws random numbers.")

    def _compare(self, at: int, batch: Any) -> None:
        self._entry.checks += 1
        if _content(pack([batch])) != _content(self._batches[at]):
            self._strikes = 2
            raise _Refused("Loading gave other batches.")

    def recorder(self, loader: Any) -> Callable[[Callable[[], Any]], Any]:
        """Stands in for each fetch of a pass."""
        began, waiting, cost, count = clock.now(), 0.0, 0.0, itertools.count()
        is_second, is_on = self._is_whole, True
        self._is_whole = False
        if not is_second:
            self.clear()

        def fetch(load: Callable[[], Any]) -> Any:
            nonlocal waiting, cost, is_on
            if not is_on:
                return load()
            at, draws, called = next(count), Draws(), clock.now()
            try:
                batch = load()
            except StopIteration:
                batch = _END
            waiting += (loaded := clock.now()) - called
            try:
                if draws.have_moved():
                    raise _Refused("Loading draws random numbers.")
                if batch is _END:
                    self._end(loader, at, waiting, loaded - began, is_second)
                else:
                    self._take(loader, at, batch, is_second)
                cost += clock.now() - loaded if at else 0.0
                if at > 4 and batch is not _END and cost > _DEAREST * (loaded - began):
                    self._strikes = 2
                    raise _Refused("")
            except Exception as error:
                is_on = False
                self._refuse(error)
            self._charge(clock.now() - loaded)
            if batch is _END:
                is_on = False
                raise StopIteration
            return batch

        return fetch

    def _take(self, loader: Any, at: int, batch: Any, is_second: bool) -> None:
        if not at:
            state, self._state = self._state, _state_of(loader)
            if is_second and state != self._state:
                raise _Refused("The dataset, its files or the loader changed between passes.")
        if is_second:
            self._compare(at, batch)
            return
        packed = pack([batch])
        if packed.nbytes * (len(loader) - at) > self._ledger.room:
            self._strikes = 2
            raise _Refused("Its batches do not fit in a tenth of the free memory.")
        if not all(is_plain(it) and getattr(it, "is_cpu", True) for it in packed.arrays):
            raise _Refused("Its batches are not plain arrays on the host.")
        self._ledger.room -= packed.nbytes
        self._batches.append(packed.map(copy_array))

    def _end(
        self, loader: Any, count: int, waiting: float, seconds: float, was_compared: bool
    ) -> None:
        if waiting < _SLOW * seconds or not 0 < count == len(self._batches):
            self._strikes = 2
            raise _Refused("")
        if _state_of(loader) != self._state:
            raise _Refused("The dataset changes as it is read.")
        self._waiting, self._is_whole = waiting, True
        self._is_ready = was_compared or not loader.num_workers

    def _refuse(self, error: Exception) -> None:
        """It gets a second chance, as a first pass may fill a cache."""
        why = str(error) if type(error) is _Refused else f"It raised {type(error).__name__}."
        self._entry.refuse(why)
        self._strikes += 1
        self.is_off, self._is_whole = self._strikes >= 2, False
        self.clear()

    def _charge(self, seconds: float) -> None:
        self._ledger.cost += seconds
        self._ledger.seconds += seconds

    def clear(self) -> None:
        self._ledger.room += sum(it.nbytes for it in self._batches)
        self._batches, self._is_ready = [], False


_END = object()


class Replay:
    def __init__(self, batches: list[Packed], entry: Entry, ledger: Ledger, each: float) -> None:
        self._batches, self._left = batches, iter(batches)
        self._entry, self._ledger, self._each = entry, ledger, each
        self.on_fetch: Callable[[Any, Callable[[], Any]], Any] = lambda _, load: load()

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> "Replay":
        return self

    def __next__(self) -> Any:
        return self.on_fetch(self, self._copy)

    def _copy(self) -> Any:
        """The loop may write to it."""
        began, batch = clock.now(), next(self._left).map(_cloned).unpack()[0]
        self._entry.calls += 1
        self._entry.seconds += self._each - (clock.now() - began)
        return batch


def _cloned(array: Any) -> Any:
    return array.clone() if torch.is_tensor(array) else array.copy(order="K")


def _content(packed: Packed) -> bytes:
    again = pack(packed.unpack())  # equal values pickle alike only once they have been unpickled
    return digest([again.skeleton, *again.arrays])


def _plan_of(loader: Any) -> list[Any]:
    draws = Draws()
    plan = list(double_of(getattr(loader, role_of(loader))))
    if draws.have_moved():
        draws.restore()
        raise _Refused("Its order is random.")
    return plan


def _state_of(loader: Any) -> bytes:
    """Of all that its batches depend on: its plan, its dataset, their code and their files."""
    packed, seen = pack([loader.dataset, loader.collate_fn, _plan_of(loader)]), dict[int, Any]()
    roots = [loader.dataset, loader.worker_init_fn, *filter(callable, packed.leaves)]
    if len(things := [it.thing for root in roots for it in reachable(root, seen)]) > _MOST_THINGS:
        raise _Refused("The dataset holds too many objects to watch.")
    snapshot, most = Snapshot(things), 4 * len(loader.dataset) + 1000
    files = list(itertools.islice(_files_in(snapshot.values), most + 1))
    if len(files) > most:
        raise _Refused("The dataset names a folder with too many files to watch.")
    facts = [packed.skeleton, repr(files), snapshot.signature, snapshot.contents()]
    return digest([*facts, *packed.arrays])


def _files_in(values: list[Any]) -> Iterator[tuple[str, int, int]]:
    """Those that are named, and those in the folders that are."""
    names = {os.fspath(it) for it in values if isinstance(it, str | os.PathLike)}
    left = sorted(it for it in names if type(it) is str and len(it) < 1024 and it.strip("./"))
    while left:
        with contextlib.suppress(OSError, ValueError):
            facts = os.stat(name := left.pop())
            yield name, facts.st_size, facts.st_mtime_ns
            if stat.S_ISDIR(facts.st_mode):
                left += (
                    it for own in os.listdir(name) if (it := os.path.join(name, own)) not in names
                )
