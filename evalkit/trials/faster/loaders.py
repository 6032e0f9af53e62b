"""Stands in for starting a DataLoader and for fetching its batches."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from evalkit.base import clock, torch_private
from evalkit.base.module_calls import Gate
from evalkit.base.patches import wrapped
from evalkit.batches.padding import first_tensors
from evalkit.changes.change import Change
from evalkit.trials.faster import early_copies
from evalkit.trials.faster.early_copies import Copier
from evalkit.trials.faster.keep_batches import Keeper, Replay
from evalkit.trials.faster.ledger import Ledger
from evalkit.trials.faster.receiving import Receiver
from evalkit.trials.faster.scene import Pass, Role, Scene

_MOST_DATASETS, _FIRST_BATCHES, _QUICK_BATCH = 16, 8, 0.002
_WORTH_KEEPING = 0.05  # seconds of loading in a pass


class Loaders:
    def __init__(
        self, scene: Scene, ledger: Ledger, gate: Gate, asked: Sequence[Change], searches: bool
    ) -> None:
        self._scene, self._ledger, self._gate = scene, ledger, gate
        self._asked, self._searches = asked, searches
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._last: dict[int, Pass] = {}  # by the id of its dataset
        self._keepers: dict[int, Keeper] = {}
        self._copiers: dict[int, Copier] = {}
        self.copying = contextlib.ExitStack()  # until the next batch, or a sign of training
        self._resting: weakref.ref[Any] | None = None  # in this iterator's pass, nothing is watched
        self.may_rest = True
        self.on_a_pass: Callable[[], None] = lambda: None  # as one begins or ends

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        gate = self._gate

        def wrap_start(original: Any) -> Any:
            def start(loader: Any) -> Any:
                if self._resting and gate.is_here:
                    self.wake()
                is_ours = gate.is_open and gate.is_here
                return self._start(loader, original) if is_ours else original(loader)

            return start

        def wrap_fetch(original: Any) -> Any:
            def fetch(iterator: Any) -> Any:
                if gate.is_open and gate.is_here:
                    return self._fetch(iterator, functools.partial(original, iterator))
                try:
                    return original(iterator)
                except StopIteration:
                    if self._resting and self._resting() is iterator:
                        self.wake()
                        self._scene.current = None
                    raise

            return fetch

        with (
            wrapped(DataLoader, "__iter__", wrap_start),
            wrapped(torch_private.loader_iterator_class(), "__next__", wrap_fetch),
            self.copying,
        ):
            try:
                yield
            finally:
                for keeper in self._keepers.values():
                    keeper.clear()
                self._keepers.clear()

    def wake(self, *_: object) -> None:
        if self._resting:
            self._resting, self._gate.is_open = None, True

    def _start(self, loader: Any, original: Callable[[Any], Any]) -> Any:
        self.on_a_pass()
        self._ledger.tell_profiles()
        this = self._scene.begin(loader, sys._getframe(2))
        last, self._last[this.dataset] = self._last.get(this.dataset), this
        self._gate.is_open, began = False, clock.now()
        try:
            if self._asked and this.may_regroup:
                loader = self._with_settings(loader, original, this)
            elif this.takes_settings and this.role is Role.VALIDATION:
                self._note_the_wait(loader)
            iterator = self._iterator(loader, original, this, last)
        finally:
            self._gate.is_open = True
        this.iterator, this.seconds = weakref.ref(iterator), clock.now() - began
        self._passes[iterator], this.name = this, type(loader.dataset).__name__
        this.may_look_ahead = Receiver.suits(loader) and not isinstance(iterator, Replay)
        return iterator

    def _note_the_wait(self, loader: Any) -> None:
        name = type(loader.dataset).__name__
        for entry in (self._ledger.entry(name, name, type(it)) for it in self._asked):
            if not entry.note:
                entry.refuse("No plain pass had shown that the loop takes all of its batches.")

    def _with_settings(self, loader: Any, original: Callable[[Any], Any], this: Pass) -> Any:
        changed, name = loader, type(loader.dataset).__name__
        for change in reversed(self._asked):
            entry = self._ledger.entry(name, name, type(change))
            if why := _why_no_copy(loader) or change.why_not(loader):
                entry.refuse(why)
                continue
            changed = change.on_loader(changed)
            entry.keep(change, "cpu")
            entry.calls += 1
        if changed is not loader:
            this.is_regrouped, this.left = True, len(changed) if this.left else 0
            if loader.persistent_workers:  # it draws a seed only when they start
                original(loader)
                changed.generator = torch.Generator()
        return changed

    def _iterator(
        self, loader: Any, start: Callable[[Any], Any], this: Pass, last: Pass | None
    ) -> Any:
        has_validated = last is not None and last.device is not None and last.role > Role.TRAINING
        will_repeat = self._scene.trains and (
            this.role is Role.VALIDATION or not torch.is_grad_enabled()
        )
        is_plain = not isinstance(loader.dataset, IterableDataset) and this.role > Role.TRAINING
        if not (self._searches and is_plain and (has_validated or will_repeat)):
            return start(loader)
        is_quick = last is not None and last.seconds < _WORTH_KEEPING
        if (
            this.dataset not in self._keepers
            and not is_quick
            and len(self._keepers) < _MOST_DATASETS
        ):
            self._keepers[this.dataset] = Keeper(loader.dataset, self._ledger)
        if keeper := self._keepers.get(this.dataset):
            if replay := keeper.replay(loader, start):
                replay.on_fetch = self._fetch
                return replay
            if not keeper.is_off:
                this.watcher = keeper.recorder(loader)
                return start(loader)
        return start(loader)

    def _fetch(self, iterator: Any, load: Callable[[], Any]) -> Any:
        scene = self._scene
        if (
            (this := scene.current) is None
            or this.iterator is None
            or this.iterator() is not iterator
        ):
            unknown = Pass(Role.UNSURE, weakref.ref(iterator), id(iterator))  # it began elsewhere
            this = scene.current = self._passes.setdefault(iterator, unknown)
        this.fetched, this.left = this.fetched + 1, max(this.left - 1, 0)
        began, cost = clock.now(), self._ledger.cost
        self._gate.is_open = False
        self.copying.close()
        try:
            is_watched = this.watcher is not None and this.role > Role.TRAINING
            batch = this.watcher(load) if is_watched else load()
        except StopIteration:
            scene.current, this.watcher, this.is_exhausted = None, None, True
            self.on_a_pass()
            raise
        finally:
            self._gate.is_open = True
            took = clock.now() - began
            this.seconds += took
            if this.device is not None and this.role > Role.TRAINING:
                self._ledger.seconds += took - (self._ledger.cost - cost)
        if this.device and this.device.type == early_copies.DEVICE and this.role > Role.TRAINING:
            self._copy_early(this, iterator, batch, began - cost)
        if this.fetched == _FIRST_BATCHES:
            this.began = began
        elif this.fetched == 2 * _FIRST_BATCHES and self._is_too_quick(this, began):
            self._resting, self._gate.is_open = weakref.ref(iterator, self.wake), False
        return batch

    def _copy_early(self, this: Pass, iterator: Any, batch: Any, began: float) -> None:
        if (copier := self._copiers.get(this.dataset)) is None:
            if not (self._searches and any(map(early_copies.is_worth_it, first_tensors(batch)))):
                return
            copier = self._copiers[this.dataset] = Copier(this.name, self._ledger, self._gate)
        copier.note_a_fetch(this.fetched, began)
        if copier.is_early:
            self.copying.enter_context(copier.copying(batch))
            if this.may_look_ahead and this.left:
                Receiver.look_ahead(iterator, batch)

    def _is_too_quick(self, this: Pass, now: float) -> bool:
        """For any change to win more than the hooks cost."""
        is_idle = self.may_rest and this.has_called and this.role > Role.TRAINING
        is_idle &= this.watcher is None and this.dataset not in self._copiers
        is_idle &= not isinstance(this.iterator and this.iterator(), Replay)
        return is_idle and now - this.began < _FIRST_BATCHES * _QUICK_BATCH


def _why_no_copy(loader: Any) -> str:
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return "On ranks, other batches could add or skip a collective."
    if loader.persistent_workers and not isinstance(loader.sampler, SequentialSampler):
        return "Its workers persist, and its order may be random."
    return ""
