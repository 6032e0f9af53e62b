"""Moves the updates of a module's own torchmetrics to the background, for one validation run.

Each metric gets its state back before anything reads it. So `self.log`, `compute` and the sync
across ranks are torchmetrics' own, and give what they would have given.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from torchmetrics import Metric, MetricCollection

from evalkit.base.libraries import within
from evalkit.base.patches import instead
from evalkit.metrics.adapters.for_torchmetrics import giving_its_state, take_state
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.strategies.strategy import checked_strategy
from evalkit.recording.bytecode import drops_the_result


class Takeover:
    def __init__(self, module: Any, options: dict[str, Any]) -> None:
        if checked_strategy(options.get("strategy", "thread"), None).has_workers:
            options = {"workers": 1, **options}  # which adds floats in the module's own order
        found = {name: it for name, it in module.named_modules() if _is_metric(it)}
        inner = {id(part) for it in found.values() for part in _parts(it)[1:]}
        self._deferred = [
            _Deferred(name, metric, options)
            for name, metric in found.items()
            # A network inside a metric, as in FID, should stay on its device.
            if id(metric) not in inner and next(metric.parameters(), None) is None
        ]
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(instead(module, "log", self._log))
        for deferred in self._deferred:
            self._undo.push(deferred.end)

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kw: Any) -> None:
        if kw.get("on_step") or any(args[2:3]):
            for deferred in self._deferred:
                if any(value is part for part in _parts(deferred.metric)):
                    deferred.give_back_with_the_batchs_value()
        log(name, value, *args, **kw)

    def end(self, error: BaseException | None = None) -> list[str]:
        """Gives every state back, and names the metrics that ran in the background."""
        names = [it.name for it in self._deferred if it.was_in_background or it.is_in_background]
        self._undo.__exit__(type(error) if error else None, error, None)
        return names


class _Deferred:
    """One metric or collection. Once it has its state back, it runs in the step as usual."""

    def __init__(self, name: str, metric: Any, options: dict[str, Any]) -> None:
        self.name, self.metric, self._options = name, metric, options
        self._pool: AsyncEvaluator | None = None
        self.was_in_background = False  # for more than a batch
        self._last_forward: Any = None
        self._patches = contextlib.ExitStack()
        if not any(part.update_called for part in _parts(metric) if isinstance(part, Metric)):
            self._intercept()

    @property
    def is_in_background(self) -> bool:
        return self._pool is not None

    def _intercept(self) -> None:
        for part in _parts(self.metric):
            for method in ("update", "forward", "compute", "reset"):
                ours = functools.partial(self._called, part, method)
                self._patches.enter_context(instead(part, method, ours))

    def _called(self, part: Any, method: str, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        only_updates = method == "update" or (method == "forward" and self._forward_only_updates())
        if part is not self.metric or not only_updates:
            if method != "reset" or self._pool is not None:
                self.end()
                return getattr(part, method)(*args, **kwargs)
            self._patches.close()  # it is still empty, and can be taken over afterwards
            part.reset()
            return self._intercept()
        self.was_in_background |= self._pool is not None
        if self._pool is None:
            self._patches.close()  # or the pool's copy would have them
            metrics = {self.name: giving_its_state(copy.deepcopy(self.metric))}
            self._pool = AsyncEvaluator(metrics, **self._options)
            self._intercept()
        self._last_forward = (args, kwargs) if method == "forward" else None
        pool_of(self._pool).update(args, kwargs, None, None)
        return None

    def _forward_only_updates(self) -> bool:
        """`metric(x, y)` as a statement, whose value for the batch is not used."""
        frame: Any = sys._getframe(1)
        while within(frame.f_globals.get("__name__", ""), ("evalkit", "torch.nn.modules")):
            frame = frame.f_back
        usual = (Metric.forward, MetricCollection.forward)
        return drops_the_result(frame.f_code, frame.f_lasti) and all(
            type(part).forward in usual for part in _parts(self.metric)
        )

    def give_back_with_the_batchs_value(self) -> None:
        last = self._last_forward
        self.end()
        if last is not None:
            twin = copy.deepcopy(self.metric)
            twin(*last[0], **last[1])
            for ours, theirs in zip(_parts(self.metric), _parts(twin), strict=True):
                ours._forward_cache = getattr(theirs, "_forward_cache", None)

    def end(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        self._patches.close()
        evaluator, self._pool, self._last_forward = self._pool, None, None
        if evaluator is not None and error is not None:
            pool_of(evaluator).abort(error)
        elif evaluator is not None:
            with evaluator:
                take_state(self.metric, pool_of(evaluator).compute("last").metrics[self.name])


def _is_metric(module: Any) -> bool:
    return isinstance(module, Metric | MetricCollection)


def _parts(metric: Any) -> list[Any]:
    return [part for part in metric.modules() if _is_metric(part)]
