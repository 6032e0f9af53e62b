"""Exact spans for starting a DataLoader and for waiting for its batches, in unedited code."""

import sys
import weakref
from collections import Counter
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torch.utils.data import DataLoader

from evalkit.base import torch_private
from evalkit.base.patches import wrapped
from evalkit.batches.layout import fields_of
from evalkit.batches.padding import first_tensors
from evalkit.data.loaders import length_of
from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.loop_log import MAX_EVENTS, LoaderPass
from evalkit.recording.pass_names import name_of_pass
from evalkit.timing.labels import code_of
from evalkit.timing.record import Label

_FETCH = code_of(Label("data", source="recognised"))
_START = code_of(Label("data", "start-up", "recognised"))


class LoaderFetches(Instrument):
    measures = "exact times for DataLoaders"
    needs_auto = True

    def start(self) -> None:
        self._workers, self._starts = 0, Counter[int]()
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self._latest: tuple[int, LoaderPass] = 0, LoaderPass(0)
        iterators = torch_private.loader_iterator_class()
        self.undo.enter_context(wrapped(iterators, "__next__", self._wrap_fetch))
        self.undo.enter_context(wrapped(DataLoader, "__iter__", self._wrap_start))

    def _wrap_start(self, original: Any) -> Any:
        log, track = self.context.log, self.context.recorder.caller

        def start(loader: Any) -> Any:
            self._workers = max(self._workers, getattr(loader, "num_workers", 0))
            if log.busy or get_ident() != log.thread or not self.working:
                return original(loader)
            spanned, began = len(track.stack) == 1, perf_counter_ns()  # explicit phases win
            try:
                log.busy = True
                if spanned:
                    track.enter(_START)
                iterator = original(loader)
            finally:
                log.busy = False
                if spanned:
                    track.exit(_START)
            self._note_start(loader, iterator, began)
            return iterator

        return start

    def _note_start(self, loader: Any, iterator: Any, began: int) -> None:
        with self.guarded():
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            this = LoaderPass(
                began, length_of(loader), size, length_of(sampler), loader.num_workers
            )
            this.key, this.number = id(loader), self._starts[id(loader)]
            this.dataset, self._starts[this.key] = id(loader.dataset), this.number + 1
            this.drops_last = bool(getattr(loader.batch_sampler, "drop_last", False))
            this.collates = not getattr(loader.collate_fn, "__name__", "").startswith("default")
            this.is_split = (this.samples or 0) < (length_of(loader.dataset) or 0)
            this.iterator, this.name = weakref.ref(iterator), name_of_pass(loader, sys._getframe(2))
            self._passes[iterator], self._latest = this, (id(iterator), this)
            self.context.log.loaders.append(this)

    def _pass_of(self, iterator: Any) -> LoaderPass:
        if iterator not in self._passes:  # it was started before the profile
            self._passes[iterator] = LoaderPass(perf_counter_ns(), iterator=weakref.ref(iterator))
            self.context.log.loaders.append(self._passes[iterator])
        self._latest = id(iterator), self._passes[iterator]
        return self._latest[1]

    def _note_stack(self, this: LoaderPass) -> None:
        with self.guarded():
            this.stack = self.context.stacks.walk(sys._getframe(2)).stack

    def _note_fields(self, this: LoaderPass, batch: Any) -> None:
        with self.guarded():
            this.fields = fields_of(batch)
            this.on_device = not all(it.is_cpu for it in first_tensors(batch))

    def _wrap_fetch(self, original: Any) -> Any:
        log, track = self.context.log, self.context.recorder.caller

        def fetch(iterator: Any) -> Any:
            if log.busy or get_ident() != log.thread or not self.working:
                return original(iterator)
            if log.before_next_batch:
                log.run_what_is_due(sys._getframe(1))
            key, this = self._latest
            if key != id(iterator):
                this = self._pass_of(iterator)
            if (count := len(this.fetches)) < 3:  # a framework may make the first from elsewhere
                self._note_stack(this)
            spanned, began = len(track.stack) == 1, perf_counter_ns()
            if count < MAX_EVENTS:
                this.fetches.append(began)
            log.loader, log.fetched_at = this, began if count else this.started
            try:
                log.busy = log.in_loader = True
                if spanned:
                    track.enter(_FETCH)
                batch = original(iterator)
            except StopIteration:
                log.in_loader, log.fetched_at, this.ended = False, None, perf_counter_ns()
                raise
            finally:
                log.busy = False
                if spanned:
                    track.exit(_FETCH)
                if not log.in_loader and log.last_site is not None and log.last_site.trains:
                    self.context.training.extend()
            if not count:
                self._note_fields(this, batch)
            return batch

        return fetch

    def snapshot(self, draft: Draft) -> None:
        validating = [it.loader.workers for it in draft.passes if it.loader]
        draft.fields["loader_workers"] = max(validating, default=self._workers)
