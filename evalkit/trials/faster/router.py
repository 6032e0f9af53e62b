"""Sends each slow validation call to its `Model`, and lets every other call pass."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from evalkit.base import clock, torch_private
from evalkit.base.module_calls import Gate
from evalkit.base.patches import when_imported, wrapped
from evalkit.changes.autocast import is_for_a_metric
from evalkit.changes.caches import dropping_caches
from evalkit.changes.catalog.generation_cache import GenerationCache, cache_is_off
from evalkit.changes.catalog.precision import Precision
from evalkit.changes.change import Call, Change, catalog
from evalkit.changes.eval_mode import device_of
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.ledger import ALL, ROUNDING, Ledger
from evalkit.trials.faster.loaders import Loaders
from evalkit.trials.faster.memory import Memory
from evalkit.trials.faster.model import Model
from evalkit.trials.faster.reuse import Reuse
from evalkit.trials.faster.scene import Pass, Role, Scene

_QUICK = 0.01  # seconds. Watching a quicker call would cost more than a change could win.
_LARGE_PART = 0.2  # of a call, for a submodule to be worth a look
_GENERATION = "transformers.generation.utils"
_UNSURE = (
    "Its outputs may feed training, so they keep every bit. If they only give scores, use the "
    "settings that tune(validate) gives."
)
_GRADIENTS = "It is called with gradients on. Validate under torch.no_grad()."


@dataclass(slots=True)
class _Known:
    """What is known of a module, whether or not it is worth a `Model`."""

    link: "weakref.ref[Module]"
    has_weights: bool
    seconds: float = 0.0  # of its last plain call
    in_a_row: int = 0  # calls since the last sign of training
    steps: int = 0  # signs of training, at its last call
    model: Model | None = None


class _Offer(NamedTuple):
    """Of a model that is running, to its submodules."""

    changes: frozenset[str]
    seconds: float  # that its own call takes
    may_round: bool


class Router:
    def __init__(
        self, scene: Scene, ledger: Ledger, asked: Sequence[Change], searches: bool
    ) -> None:
        """Unless it `searches`, it makes only the changes that were `asked` for."""
        self._scene, self._ledger, self._searches, self._gate = scene, ledger, searches, Gate()
        self._asked = [it for it in asked if not it.needs_a_copy]
        self._has_settings = bool(asked) or scene.is_tuned
        self._has_guessed = False  # that no training will come, and has rounded outputs
        self._precision = next((it for it in asked if isinstance(it, Precision)), None)
        live = (it for it in catalog().values() if "for_a_call" in vars(it))
        usual = {Reuse.name, *(it.name for it in live if it.method == "__call__")}
        self._offered = usual if searches else usual & {it.name for it in asked}
        self._memory = Memory(ledger) if searches else None
        for_loaders = [it for it in asked if it.needs_a_copy]
        self._loaders = Loaders(scene, ledger, self._gate, for_loaders, searches)
        self._loaders.on_a_pass, self._loaders.may_rest = self._between_passes, not asked
        self._modules: dict[tuple[int, str], _Known] = {}
        self._learning: dict[int, set[int]] = {}  # the ids of weights, by that of their optimiser
        self._offer: _Offer | None = None
        # A stretch of validation lasts until the next sign of training.
        self._stretch: contextlib.ExitStack | None = None
        self._in_short_floats: dict[int, Call] = {}  # by the id of a module
        self.on_a_call: Callable[[Live, Pass | None], None] = lambda *_: None

    @contextlib.contextmanager
    def routing(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(self._end)
            undo.enter_context(self._gate.leading_to(self._call))
            undo.enter_context(self._loaders.watched())
            undo.callback(register_optimizer_step_post_hook(self._stepped).remove)
            # A program that builds a model, or collects its garbage, may be done with another.
            undo.callback(register_module_parameter_registration_hook(self._let_go).remove)
            gc.callbacks.append(self._collecting)
            undo.callback(gc.callbacks.remove, self._collecting)
            if self._searches:
                undo.enter_context(when_imported(_GENERATION, lambda: self._watch_generate(undo)))
            self._ledger.tell_profiles()
            yield

    def _end(self) -> None:
        self._end_the_stretch()
        for key in list(self._modules):
            self._forget(key)

    # Model calls.

    def _call(
        self, module: Module, run: Any, args: Any, kwargs: Any, method: str = "__call__"
    ) -> Any:
        known = self._modules.get((id(module), method)) or self._meet(module, method)
        if not known.has_weights:  # it may only pass the call on to a model
            return run(*args, **kwargs)
        scene, offer = self._scene, self._offer
        if known.steps != scene.steps:
            known.steps, known.in_a_row = scene.steps, 0
        known.in_a_row += 1
        try:
            self._gate.is_open = False
            if torch.is_grad_enabled() and method == "__call__":
                if offer is None and any(it.requires_grad for it in module.parameters()):
                    self._note_gradients(module)
                return run(*args, **kwargs)
            now, least = scene.current, max(_QUICK, _LARGE_PART * offer.seconds if offer else 0)
            is_new = offer is None and not (known.seconds and (now is None or now.has_called))
            was_rescued = known.model is not None and known.model.was_rescued
            if known.seconds >= least or is_new or was_rescued or self._asked:
                return self._look(module, run, (args, kwargs), known, method)
            began, output = clock.now(), run(*args, **kwargs)
            known.seconds = clock.now() - began
            if offer is None and not (now and now.role is Role.TRAINING):
                self._ledger.seconds += known.seconds
            return output
        finally:
            self._gate.is_open = True

    def _look(self, module: Module, run: Any, inputs: Any, known: _Known, method: str) -> Any:
        began, now, is_outermost = clock.now(), self._scene.current, self._offer is None
        role, takes_settings = self._scene.of_a_call(caller := sys._getframe(3), known.in_a_row)
        if self._precision and is_outermost and not takes_settings:
            self._end_the_stretch()
        if role is Role.TRAINING or torch_private.is_being_watched():
            return run(*inputs[0], **inputs[1])
        is_vouched_for = takes_settings and self._has_settings
        may_round = role is Role.VALIDATION and (
            self._offer.may_round
            if self._offer
            else is_vouched_for or method != "__call__" or self._scene.only_scores(caller)
        )
        if not may_round and is_outermost and known.in_a_row > 4 and known.seconds >= _QUICK:
            self._note(module, ROUNDING, _UNSURE)
        self._ledger.tell_profiles()
        self._stretch = self._stretch or contextlib.ExitStack()
        model, device = self._model_for(module, known, method), device_of(module)
        assert device is not None
        call = functools.partial(_run, run, method == "__call__")
        if self._precision and takes_settings and is_outermost and not is_for_a_metric(module):
            call = self._in_a_lower_precision(self._precision, call, module, device)
        parts = model.for_its_parts if known.seconds > 2 * _QUICK else frozenset()
        left = now.left * max(known.in_a_row // max(now.fetched, 1), 1) if now else 0
        goes_on = self._scene.trains or now is None or known.in_a_row > now.fetched
        live = Live(
            module,
            device,
            call,
            inputs,
            may_round=may_round,
            asked=self._asked if takes_settings else (),
            calls_left=left,
            calls_to_come=left + (model.calls if goes_on else 0),
            opening=functools.partial(self._offering, _Offer(parts, known.seconds, may_round)),
        )
        if is_outermost and device.type == "cpu" and self._memory:
            output = self._memory.run(lambda: model.call(live))
        else:
            output = model.call(live)
        self._has_guessed |= live.is_changed and not (self._scene.trains or is_vouched_for)
        took, known.seconds = clock.now() - began, model.seconds or live.seconds
        self._ledger.cost += max(took - live.seconds, 0.0)
        if is_outermost:
            self._ledger.seconds += took
            self.on_a_call(live, now)
            if now is not None:
                now.device = device
        return output

    @contextlib.contextmanager
    def _offering(self, offer: _Offer) -> Iterator[None]:
        before = self._offer
        try:
            self._gate.is_open, self._offer = bool(offer.changes), offer
            yield
        finally:
            self._gate.is_open, self._offer = False, before

    def _meet(self, module: Module, method: str) -> _Known:
        key = id(module), method
        link = weakref.ref(module, lambda _: self._forget(key))
        has_weights = next(module.parameters(), None) is not None
        return self._modules.setdefault(key, _Known(link, has_weights))

    def _forget(self, key: tuple[int, str]) -> None:
        if (known := self._modules.pop(key, None)) and known.model:
            known.model.close()

    def _model_for(self, module: Module, known: _Known, method: str) -> Model:
        if known.model is None:
            offered = self._offer.changes if self._offer else self._offered
            own = offered if method == "__call__" else {GenerationCache.name}
            known.model = Model(module, self._ledger, own, method)
        if known.model.steps != self._scene.steps:
            known.model.steps = self._scene.steps
            known.model.meet_training(
                module, self._scene.trains, set().union(*self._learning.values())
            )
        return known.model

    def _in_a_lower_precision(
        self, precision: Precision, call: Call, module: Module, device: torch.device
    ) -> Any:
        assert self._stretch is not None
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
                is_ours = self._gate.is_open and self._gate.is_here and self._offer is None
                if not (is_ours and isinstance(model, Module) and cache_is_off(model, kwargs)):
                    return original(model, *args, **kwargs)
                run = functools.partial(original, model)
                return self._call(model, run, args, kwargs, GenerationCache.method)

            return generate

        undo.enter_context(wrapped(sys.modules[_GENERATION].GenerationMixin, "generate", wrap))

    def _note(self, module: Module, changes: str, why: str) -> None:
        name = type(module).__name__
        self._ledger.entry((name, why), name, changes).refuse(why)

    # Training, and the ends of passes.

    def _note_gradients(self, module: Module) -> None:
        self._scene.note_training()
        self._end_the_stretch()
        if not self._learning and not getattr(module, "training", True):
            self._note(module, ALL, _GRADIENTS)

    def _stepped(self, optimiser: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling() or not self._gate.is_here:
            return
        self._loaders.wake()
        if self._has_guessed:
            self._ledger.stop(
                "It saw no code for training, and let a loop's outputs round differently. But the "
                "program now trains, perhaps on them. If that loop only gives scores, use the "
                "settings that tune(validate) gives. Otherwise begin faster() after it."
            )
        if (now := self._scene.current) and now.is_regrouped:
            self._ledger.stop(
                "It took a loader for validation's and changed its batches, but the model trains "
                "on them. Use the settings that tune(validate) gives, or none."
            )
        self._scene.note_training()
        self._end_the_stretch()
        if id(optimiser) not in self._learning:
            groups = optimiser.param_groups
            self._learning[id(optimiser)] = {id(it) for each in groups for it in each["params"]}

    def _end_the_stretch(self) -> None:
        """Training gets back the memory, and none of the tables in 16 bits."""
        self._loaders.copying.close()
        if (stretch := self._stretch) is not None:
            self._stretch, self._in_short_floats = None, {}
            stretch.close()
            self._between_passes()
            if self._memory:
                self._memory.release()

    def _models(self) -> list[Model]:
        return [it.model for it in list(self._modules.values()) if it.model is not None]

    def _between_passes(self) -> None:
        for model in self._models():
            model.begin_a_pass()

    def _let_go(self, *_: object) -> None:
        for model in self._models():
            model.snapshot = None

    def _collecting(self, phase: str, facts: dict[str, int]) -> None:
        if phase == "start" and facts["generation"] == 2:
            self._let_go()


def _run(run: Any, is_a_call: bool, module: Module, arguments: Any) -> Any:
    """A change may have put a stand-in on the module itself."""
    own = is_a_call and vars(module).get(torch_private.module_call_hook()[1])
    return (own or run)(*arguments[0], **arguments[1])
