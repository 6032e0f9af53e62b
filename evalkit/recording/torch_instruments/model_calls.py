"""Exact spans for DataLoader waits and outermost model calls in unedited code.

Global module hooks make torch.compile warn and recompile. So the hook is a class attribute that
every eager call consults, and that the compiler never looks at.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from evalkit.base import torch_private
from evalkit.base.patches import wrapped
from evalkit.recording import roles
from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.repeated_inputs import LastInputs, first_tensors
from evalkit.timing.labels import code_of
from evalkit.timing.record import Label, ModelCalls, Stack
from evalkit.timing.recorder import Active

MAX_SITES = 2000
_PREDICT = code_of(Label("predict", source="recognised"))
_FETCH = code_of(Label("data", source="recognised"))
_START = code_of(Label("data", "start-up", "recognised"))


@dataclass(slots=True, eq=False)
class _Site:
    stack: Stack
    in_metric: bool
    with_grad: bool
    train_mode: bool
    calls: int = 0
    nanoseconds: int = 0
    repeats: int = 0
    output_bytes: int = 0
    trains: bool = False


class ModelWatcher(Instrument):
    measures = "exact times for model calls and DataLoaders"
    needs_auto = True

    def start(self) -> None:
        self._loader_workers = 0
        self._recorder, self._stacks = self.context.recorder, self.context.stacks
        self._training, self._track = self.context.training, self._recorder.caller
        self._thread = threading.get_ident()
        self._sites: dict[tuple[Any, ...], _Site] = {}
        self._inputs = LastInputs()
        self._busy = False  # inside a model call or a fetch
        self._first_child_of: _Site | None = None
        self._in_loader = False
        self._fetched_at: int | None = None
        self._loader_started_at: int | None = None
        self._previous: _Site | None = None
        self._step: tuple[int, bool] = (0, False)
        self._install()

    def _install(self) -> None:
        owner, hook, plain_call = torch_private.module_call_hook()

        def wrap_calls(outer: Any) -> Any:  # `outer` is another profile's hook, or None
            def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
                run = outer.__get__(module) if outer else plain_call(module)
                if self._busy:
                    if self._first_child_of is not None:
                        self._note_child(module, args, kwargs)
                elif self._watching():
                    return self._call(module, run, args, kwargs)
                return run(*args, **kwargs)

            torch_private.never_compile(call, plain_call, inside=False)
            return call

        def wrap_fetches(fetch: Any) -> Any:
            return lambda iterator: self._load(_FETCH, fetch, iterator)

        def wrap_starts(start: Any) -> Any:
            return lambda loader: self._load(_START, start, loader)

        torch_private.never_compile(ModelWatcher._call, ModelWatcher._timed, inside=False)
        torch_private.never_compile(
            *(ModelWatcher._before_call, ModelWatcher._after_call, ModelWatcher._note_child),
            *(ModelWatcher._watching, type(self._track).enter, type(self._track).exit),
            inside=True,
        )
        iterators = torch_private.loader_iterator_class()
        self.undo.enter_context(wrapped(owner, hook, wrap_calls))
        self.undo.enter_context(wrapped(iterators, "__next__", wrap_fetches))
        self.undo.enter_context(wrapped(DataLoader, "__iter__", wrap_starts))
        self.undo.callback(register_optimizer_step_post_hook(self._stepped).remove)

    def _watching(self) -> bool:
        on_thread = threading.get_ident() == self._thread
        return on_thread and self.working and self._recorder in Active.recorders

    def _timed(self, code: int, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        spanned = len(self._track.stack) == 1  # explicit phases win
        try:
            self._busy = True
            if spanned:
                self._track.enter(code)
            return run(*args, **kwargs)
        finally:
            self._busy, self._first_child_of = False, None
            if spanned:
                self._track.exit(code)

    def _load(self, code: int, run: Callable[[Any], Any], subject: Any) -> Any:
        if code == _START:
            self._loader_workers = max(self._loader_workers, getattr(subject, "num_workers", 0))
        if self._busy or not self._watching():
            return run(subject)
        if code == _START:
            self._loader_started_at = perf_counter_ns()
        else:
            self._fetched_at = self._loader_started_at or perf_counter_ns()
            self._loader_started_at = None
        self._in_loader = True
        try:
            return self._timed(code, run, (subject,), {})
        except StopIteration:
            self._in_loader, self._fetched_at = False, None
            if self._previous is not None and self._previous.trains:
                self._training.extend()
            raise

    def _call(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        code, site, began = self._before_call(module, args, kwargs)
        if code is None:
            return run(*args, **kwargs)
        output = self._timed(code, run, args, kwargs)
        if site is not None:
            self._after_call(site, output, began)
        return output

    def _before_call(
        self, module: Module, args: Any, kwargs: Any
    ) -> tuple[int | None, _Site | None, int]:
        """The label to time the call under, and for a model its site and the time."""
        with self.guarded():
            code = _label_of(type(module))
            if code != _PREDICT:
                return code, None, 0
            site = self._site(module)
            if not site.in_metric:  # as the network inside FID is
                began = perf_counter_ns()
                self._note_input(site, module, args, kwargs, first_child=True)
                return code, site, began
        return None, None, 0

    def _after_call(self, site: _Site, output: Any, began: int) -> None:
        with self.guarded():
            self._note_output(site, output, began)

    def _site(self, module: Module) -> _Site:
        leaf: FrameType | None = sys._getframe(3)
        chain = self._stacks.chain(leaf)
        modes = torch.is_grad_enabled(), getattr(module, "training", False)
        key: tuple[Any, ...] = (*modes, *[(id(frame.f_code), frame.f_lasti) for frame in chain])
        if key not in self._sites and len(self._sites) >= MAX_SITES:
            key = modes
        if key not in self._sites:
            in_metric = any(self._stacks.function(frame).in_metric_library for frame in chain)
            if not in_metric:
                self._stacks.drivers.update(id(frame.f_code) for frame in chain)
            # A wrapper may be in train mode over a network in eval mode: the leaves decide.
            leaves = [part for part in module.modules() if _minds_the_mode(part)]
            train_mode = any(getattr(part, "training", False) for part in leaves)
            self._sites[key] = _Site(self._stacks.walk(leaf).stack, in_metric, modes[0], train_mode)
        return self._sites[key]

    def _note_child(self, module: Module, args: Any, kwargs: Any) -> None:
        """`model.predict` may skip `model.__call__`, but both reach the same first layer."""
        site = self._first_child_of
        if site is not None and self._watching():
            with self.guarded():
                self._note_input(site, module, args, kwargs, first_child=False)

    def _note_input(
        self, site: _Site, module: Module, args: Any, kwargs: Any, first_child: bool
    ) -> None:
        self._first_child_of = site if first_child else None
        if not site.train_mode and self._inputs.is_repeat(module, (args, kwargs), site):
            site.repeats += 1
            self._first_child_of = None

    def _note_output(self, site: _Site, output: Any, began: int) -> None:
        site.calls += 1
        site.nanoseconds += perf_counter_ns() - began
        after_training = self._previous is not None and self._previous.trains
        # A step begins at its fetch. Without a loader, each call is a step of its own.
        if self._fetched_at is not None or not self._in_loader:
            self._step, self._fetched_at = (self._fetched_at or began, after_training), None
        self._previous, step = site, self._step
        if not site.with_grad and site.calls > 1:
            return
        tensors = first_tensors(output)
        site.output_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        graphs = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
        site.with_grad = bool(graphs)

        def reached(_: object) -> None:
            site.trains = True
            self._training.backward(*step)

        for node in graphs:
            node.register_prehook(reached)

    def _stepped(self, optimizer: object, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            self._training.extend()

    def snapshot(self, draft: Draft) -> None:
        draft.fields["loader_workers"] = self._loader_workers
        draft.fields["model_calls"] = tuple(
            ModelCalls(
                site.stack,
                site.calls,
                site.nanoseconds / 1e9,
                site.with_grad,
                site.train_mode,
                site.repeats,
                site.output_bytes,
            )
            for site in self._sites.values()
            if site.calls and not site.trains
        )


_labels: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()


def _label_of(kind: type) -> int:
    if kind not in _labels:
        scores = roles.is_library_metric(kind) or torch_private.is_loss(kind)
        label = Label("accumulate", kind.__name__, "recognised")
        _labels[kind] = code_of(label) if scores else _PREDICT
    return _labels[kind]


def _minds_the_mode(module: Module) -> bool:
    if torch_private.is_dropout(module):
        return getattr(module, "p", 0) > 0
    dropout = getattr(module, "dropout", 0)  # recurrent and attention layers
    tracks = getattr(module, "track_running_stats", False)
    return bool(tracks) or (isinstance(dropout, float) and dropout > 0)
