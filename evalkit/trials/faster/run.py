"""`faster()`: sends each model call and each loader's pass to what may speed it up."""

import contextlib
import dataclasses
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from evalkit.base import clock, torch_private
from evalkit.base.errors import EvalkitError, InputError
from evalkit.base.module_calls import Gate
from evalkit.base.patches import when_imported, wrapped
from evalkit.changes.autocast import is_for_a_metric
from evalkit.changes.caches import dropping_caches
from evalkit.changes.catalog.generation_cache import GenerationCache, cache_is_off
from evalkit.changes.catalog.precision import Precision
from evalkit.changes.catalog.skip_padding import padding_in
from evalkit.changes.change import Call, Change, Job, catalog
from evalkit.changes.eval_mode import device_of
from evalkit.changes.settings import Loop, Settings, changes_in, checked_settings
from evalkit.report import faster as view
from evalkit.report.dataframes import frame
from evalkit.report.shown import Shown
from evalkit.report.table import Page
from evalkit.timing.record import Applied
from evalkit.timing.recorder import Active
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.ledger import Ledger
from evalkit.trials.faster.loaders import Loaders
from evalkit.trials.faster.memory import Memory
from evalkit.trials.faster.model import Model
from evalkit.trials.faster.reuse import Reuse
from evalkit.trials.faster.scene import Pass, Role, Scene

if TYPE_CHECKING:
    from pandas import DataFrame

_QUICK = 0.01  # seconds. Watching a quicker call would cost more than a change could win.
_LARGE_PART = 0.2  # of a call, for a submodule to be worth a look
_GENERATION = "transformers.generation.utils"


def faster(settings: Settings | None = None) -> "Run":
    """Speed up the validation in a `with` block, and leave its scores and its training the same.

    Each change is first tried on the program's own calls, beside the plain way. `settings` adds
    those that only the scores can vouch for. `tune(validate).settings` has checked them.
    """
    return Run(checked_settings(settings))


@dataclass(slots=True)
class _Known:
    """What is known of a module, whether or not it is worth a `Model`."""

    link: "weakref.ref[Module]"
    has_weights: bool
    seconds: float = 0.0  # of its last call
    in_a_row: int = 0  # calls since the last sign of training
    steps: int = 0  # signs of training, at its last call
    model: Model | None = None


class Run(Shown):
    """What `faster` has done so far. Print it, or show it in a notebook."""

    _running = False

    def __init__(
        self, settings: Settings, searches: bool = True, owner: FrameType | None = None
    ) -> None:
        """Unless it `searches`, it makes only the changes of the settings."""
        self._owner = owner
        self.job: Job | None = None  # of the slowest call, for `tune`
        self._settings, self._searches, self._ledger = settings, searches, Ledger()
        self._undo, self._stretch = contextlib.ExitStack(), contextlib.ExitStack()
        self._modules: dict[tuple[int, str], _Known] = {}
        self._learning: set[int] = set()  # the ids of the weights that optimisers have
        self._optimisers: set[int] = set()
        self._in_short_floats: dict[int, Call] = {}  # by the id of a module
        self._inside: tuple[frozenset[str], float] | None = None  # what a call offers its parts
        self._is_active = self._has_begun = False
        changes = changes_in(settings)
        self._precision = next((it for it in changes if isinstance(it, Precision)), None)
        self._for_loaders = [it for it in changes if it.needs_a_copy]
        self._for_calls = [it for it in changes if not it.needs_a_copy and it != self._precision]
        usual = {it.name for it in catalog().values() if it.method == "__call__" and _is_live(it)}
        self._offered = (usual | {Reuse.name}) if searches else {it.name for it in self._for_calls}

    def __enter__(self) -> "Run":
        if self._has_begun or Run._running:
            raise InputError("faster() is running already, or has ended. Use one block at a time.")
        owner, self._owner = self._owner or sys._getframe(1), None
        while owner.f_globals.get("__name__") == "contextlib" and owner.f_back is not None:
            owner = owner.f_back
        with contextlib.ExitStack() as undo:
            self._has_begun = Run._running = True
            undo.callback(setattr, Run, "_running", False)
            self._begin(undo, owner)
            self._undo = undo.pop_all()
        return self

    def _begin(self, undo: contextlib.ExitStack, owner: FrameType) -> None:
        self._scene, self._gate = Scene(owner, self._settings.checked_in), Gate()
        self._memory = Memory(self._ledger) if self._searches else None
        loaders = Loaders(self._scene, self._ledger, self._gate, self._for_loaders, self._searches)
        loaders.on_a_pass, loaders.may_rest = self._between_passes, self._precision is None
        self._wake = loaders.wake
        undo.callback(self._end)
        undo.enter_context(self._gate.leading_to(self._call))
        undo.enter_context(loaders.watched())
        undo.callback(register_optimizer_step_post_hook(self._stepped).remove)
        # A program that builds another model, or collects its garbage, may be done with this one.
        undo.callback(register_module_parameter_registration_hook(self._let_go).remove)
        gc.callbacks.append(self._collecting)
        undo.callback(gc.callbacks.remove, self._collecting)
        later = undo.enter_context(contextlib.ExitStack())
        if self._searches:
            undo.enter_context(when_imported(_GENERATION, lambda: self._watch_generate(later)))
        self._tell_profiles()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()
        if self._ledger.error is not None and (error is None or isinstance(error, SystemExit)):
            raise self._ledger.error

    def _end(self) -> None:
        self._end_the_stretch()
        for key in list(self._modules):
            self._forget(key)
        self.loops: tuple[Loop, ...] = tuple(self._scene.loops)
        self._scene.close()

    # Model calls.

    def _call(
        self, module: Module, run: Any, args: Any, kwargs: Any, method: str = "__call__"
    ) -> Any:
        known = self._modules.get((id(module), method)) or self._meet(module, method)
        if not known.has_weights:  # it may only pass the call on to a model
            return run(*args, **kwargs)
        scene, gate, inside = self._scene, self._gate, self._inside
        if known.steps != scene.steps:
            known.steps, known.in_a_row = scene.steps, 0
        known.in_a_row += 1
        gate.is_open = False
        try:
            if torch.is_grad_enabled() and method == "__call__":
                if inside is None and any(it.requires_grad for it in module.parameters()):
                    self._note_gradients(module)
                return run(*args, **kwargs)
            least = max(_QUICK, _LARGE_PART * inside[1]) if inside else _QUICK
            now = scene.current
            is_new = not inside and not (known.seconds and (now is None or now.has_called))
            if known.seconds >= least or is_new or self._precision or self._for_calls:
                return self._look(module, run, (args, kwargs), known, method)
            began, output = clock.now(), run(*args, **kwargs)
            known.seconds = clock.now() - began
            if inside is None and now and now.role > Role.TRAINING:
                self._ledger.seconds += known.seconds
            return output
        finally:
            gate.is_open, self._inside = True, inside

    def _look(self, module: Module, run: Any, inputs: Any, known: _Known, method: str) -> Any:
        scene, inside, began = self._scene, self._inside, clock.now()
        role, takes_settings = scene.of_a_call(sys._getframe(3), known.in_a_row)
        if now := scene.current:
            now.has_called = True
        if self._precision and not takes_settings and inside is None:
            self._end_the_stretch()
        if role is Role.TRAINING or torch_private.is_being_watched():
            return run(*inputs[0], **inputs[1])
        self._is_active = True
        self._tell_profiles()
        device = device_of(module) or torch.device("cpu")
        model = self._model_for(module, known, method)
        parts = model.for_its_parts if known.seconds > 2 * _QUICK else frozenset()
        opening = functools.partial(self._offering, parts, known.seconds)

        def call(module: Module, arguments: Any) -> Any:
            own = vars(module).get(torch_private.module_call_hook()[1])  # a change's
            return (own if own and method == "__call__" else run)(*arguments[0], **arguments[1])

        if self._precision and takes_settings and inside is None and not is_for_a_metric(module):
            call = self._in_a_lower_precision(self._precision, call, module, device)  # type: ignore[assignment]
        asked = self._for_calls if takes_settings else ()
        left = now.left * max(known.in_a_row // max(now.fetched, 1), 1) if now else 0
        live = Live(module, device, call, inputs, role is Role.VALIDATION, asked, left, opening)
        if role is Role.UNSURE and inside is None and known.in_a_row > 4:
            self._note(module, _UNSURE)
        if inside is None and device.type == "cpu" and self._memory:
            output = self._memory.run(lambda: model.call(live), lambda: clock.now() - began)
        else:
            output = model.call(live)
        took, known.seconds = clock.now() - began, model.seconds or live.seconds
        self._ledger.cost += max(took - live.seconds, 0.0)
        if inside is None:
            self._ledger.seconds += took
            if now is not None:
                now.device = device
        if not self._searches and inside is None:
            self._note_the_job(live, now)
        return output

    @contextlib.contextmanager
    def _offering(self, changes: frozenset[str], seconds: float) -> Iterator[None]:
        """To the submodules of a model whose call takes that long."""
        before = self._inside
        try:
            self._gate.is_open, self._inside = bool(changes), (changes, seconds)
            yield
        finally:
            self._gate.is_open, self._inside = False, before

    def _meet(self, module: Module, method: str) -> _Known:
        key = id(module), method
        link = weakref.ref(module, lambda _: self._forget(key))
        has_weights = next(module.parameters(), None) is not None
        return self._modules.setdefault(key, _Known(link, has_weights))

    def _forget(self, key: tuple[int, str]) -> None:
        if (known := self._modules.pop(key, None)) and known.model:
            known.model.close()

    def _model_for(self, module: Module, known: _Known, method: str) -> Model:
        if (model := known.model) is None:
            offered = self._inside[0] if self._inside else self._offered
            own = {GenerationCache.name} if method != "__call__" else offered
            model = known.model = Model(module, self._ledger, own, method)
            if self._learning.isdisjoint(id(it) for it in module.parameters() if it.requires_grad):
                model.is_frozen = self._scene.trains
            else:
                model.learns()
        return model

    def _in_a_lower_precision(
        self, precision: Precision, call: Any, module: Module, device: torch.device
    ) -> Callable[[Any, Any], Any]:
        if (run := self._in_short_floats.get(id(module))) is None:
            caches = dropping_caches(lambda _, work: work(), module)
            run = self._in_short_floats[id(module)] = self._stretch.enter_context(caches)
        entry = self._ledger.entry(type(module), type(module).__name__, Precision)
        entry.keep(precision, device.type)
        entry.calls += 1
        return precision.around(lambda *given: run(module, lambda: call(*given)), device)

    def _watch_generate(self, undo: contextlib.ExitStack) -> None:
        def wrap(original: Any) -> Any:
            @functools.wraps(original)
            def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
                is_ours = self._gate.is_open and self._gate.is_here and self._inside is None
                if not (is_ours and isinstance(model, Module) and cache_is_off(model, kwargs)):
                    return original(model, *args, **kwargs)
                return self._call(
                    model, functools.partial(original, model), args, kwargs, "generate"
                )

            return generate

        undo.enter_context(wrapped(sys.modules[_GENERATION].GenerationMixin, "generate", wrap))

    # Training, and the ends of passes.

    def _note_gradients(self, module: Module) -> None:
        self._scene.note_training()
        self._end_the_stretch()
        if not self._optimisers and not getattr(module, "training", True):
            self._note(module, "It is called with gradients on. Validate under torch.no_grad().")

    def _stepped(self, optimiser: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling() or not self._gate.is_here:
            return
        self._wake()
        if (now := self._scene.current) and now.is_regrouped:
            self._ledger.error = EvalkitError(
                "faster() took a loader for validation's and changed its batches, but the model "
                "trains on them. Use the settings that tune(validate) gives, or none."
            )
            raise self._ledger.error
        self._scene.note_training()
        self._end_the_stretch()
        if id(optimiser) not in self._optimisers:
            self._optimisers.add(id(optimiser))
            self._learning |= {id(it) for each in optimiser.param_groups for it in each["params"]}

    def _end_the_stretch(self) -> None:
        """Of validation. Training gets back the memory, and none of the tables in 16 bits."""
        if self._is_active:
            self._is_active = False
            self._in_short_floats.clear()
            self._stretch.close()
            self._between_passes()
            if self._memory:
                self._memory.release()

    def _between_passes(self) -> None:
        self._let_go()
        for known in list(self._modules.values()):
            if known.model is not None:
                known.model.begin_a_pass()

    def _let_go(self, *_: object) -> None:
        for known in list(self._modules.values()):
            if known.model is not None:
                known.model.snapshot = None

    def _collecting(self, phase: str, facts: dict[str, int]) -> None:
        if phase == "start" and facts["generation"] == 2:
            self._let_go()

    # The report.

    def _note(self, module: Module, why: str) -> None:
        name = type(module).__name__
        self._ledger.entry((name, why), name, None).refuse(why)

    def _note_the_job(self, live: Live, now: Pass | None) -> None:
        padded = padding_in(live.inputs) or (self.job and self.job.length)
        size, batches = (now.batch_size, now.fetched + now.left) if now else (0, 0)
        if self.job is None or size * batches >= self.job.samples:
            self.job = Job(live.model, live.device, None, size, size * batches, None, live.seconds)
        self.job = dataclasses.replace(self.job, length=len if padded else None)

    def why_unused(self) -> str:
        """Why a change that the settings ask for was not made."""
        changes = self._ledger.so_far().changes
        used = {it.change for it in changes if it.status == "kept"}
        unused = [it for it in changes_in(self._settings) if str(it) not in used]
        notes = (it.note for it in changes if it.status != "kept")
        return next(notes, f"No loop could take {unused[0]}.") if unused else ""

    def _tell_profiles(self) -> None:
        for recorder in Active.recorders:
            if recorder.faster is None:
                recorder.faster = functools.partial(self._ledger.so_far, self._ledger.so_far())

    @property
    def table(self) -> "DataFrame":
        """A row for each change to each model and loader, with those that were not used."""
        fields = [it for it in Applied.__struct_fields__ if it != "kind"]
        changes = view.in_order(self._ledger.so_far())
        return frame([[getattr(it, name) for name in fields] for it in changes], fields)

    def _page(self) -> Page:
        done = self._ledger.so_far()
        rest = "To see what is left to win, use python -m evalkit.profile --faster."
        return Page(view.verdict_of(done), view.tables(done), footnotes=[rest])


_UNSURE = (
    "Its outputs may feed training, so it gets only changes that keep every bit. If it validates, "
    "call it from a function with a name such as validate or evaluate."
)


def _is_live(kind: type[Change]) -> bool:
    return "for_a_call" in vars(kind)
