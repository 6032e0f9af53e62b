"""Which changes to try, in which order. Each is tried on top of the best so far."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from evalkit.base.system.machine import default_workers, usable_cores
from evalkit.changes import speed_ups
from evalkit.changes.eval_mode import device_of
from evalkit.data.rebuilding import why_not
from evalkit.trials.tuning.batching import TINY, Batching
from evalkit.trials.tuning.contest import Contest
from evalkit.trials.tuning.trials import Run

Vary = Mapping[str, list[Any] | None]  # what may change, and the values if the user chose them
_PROMISING = 0.08  # of the time; a smaller phase cannot give a gain that stands out


class Search:
    def __init__(self, contest: Contest, vary: Vary, asked: bool) -> None:
        self._contest, self._vary, self._asked = contest, vary, asked
        self._runner, self._samples = contest.runner, contest.runner.samples
        self._device = device_of(self._runner.model) or torch.device("cpu")
        self._batching = Batching(contest, vary.get("batch_size", []), "sort_by" in vary)
        # Each step, and the time that it could win from.
        steps: dict[str, tuple[Callable[[], Any], Callable[[Run], float]]] = {
            "batch_size": (self._batching.run, self._for_batch_size),
            "channels_last": (self._memory_format, lambda run: run.model * 0.99),
            "precision": (self._precision, lambda run: run.model * 0.98),
            "loader_workers": (self._loader_workers, self._for_loader_workers),
            "prefetch": (lambda: self._each("prefetch", [2]), lambda run: run.data * 0.99),
            "strategy": (self._strategy, lambda run: run.scoring),
        }
        sorts = {"batch_size"} if "sort_by" in vary else set()
        self.step = ""  # that is running
        self._left = {name: it for name, it in steps.items() if name in vary.keys() | sorts}

    def run(self) -> None:
        while self._left:
            last = self._contest.best.last
            self.step = max(self._left, key=lambda it: self._left[it][1](last))
            step, promise = self._left.pop(self.step)
            if self._asked or promise(last) >= _PROMISING * last.growing:
                step()
        if "compile" in self._vary:
            self.step = "compile"
            self._each("compile", [True])
        if self._contest.best.changes.keys() & {"channels_last", "precision", "strategy"}:
            self.step = "batch_size"
            if "compile" not in self._contest.best.changes:  # or each size would be compiled
                self._batching.run()  # gains do not multiply, and the best size may have moved
        self.step = ""

    def _each(self, name: str, usual: Iterable[Any]) -> None:
        for value in self._vary[name] or usual:
            self._contest.attempt({name: value})

    def _memory_format(self) -> None:
        if speed_ups.channels_first_weights(self._runner.model):
            self._each("channels_last", [True])

    def _precision(self) -> None:
        if self._vary["precision"] or not self._contest.checks.in_short_floats:
            self._each("precision", speed_ups.fast_precisions(self._device))

    def _for_batch_size(self, run: Run) -> float:
        """A tiny batch is mostly fixed costs, in every phase."""
        best = self._contest.best
        is_tiny = self._samples.can_rebatch and self._batching.seconds_per_batch(best) < TINY
        return run.growing if is_tiny else max(run.model, run.growing / 4)

    def _for_loader_workers(self, run: Run) -> float:
        """Workers that are not needed cost their start, and a core."""
        return run.wall if getattr(self._samples.loader, "num_workers", 0) else run.data

    def _loader_workers(self) -> None:
        loader = self._samples.loader
        if not why_not("loader_workers", loader):
            most, run = default_workers(usable_cores()), self._contest.best.last
            starved = run.data >= _PROMISING * run.growing or self._asked
            counts = [most, max(1, most // 2)] * starved + [0]
            self._each("loader_workers", [it for it in counts if it != loader.num_workers])

    def _strategy(self) -> None:
        self._each("strategy", ["gpu"] * (self._device.type != "cpu") + ["thread", "process"])
