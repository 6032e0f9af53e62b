"""`BackgroundValidator`: its arguments, and how the ranks learn what rank 0 does."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.system.machine import local_ranks, usable_cores
from evalkit.base.torch_private import uncompiled
from evalkit.batches.transfer import checked_device
from evalkit.changes.eval_mode import device_of
from evalkit.data.rebuilding import with_loader
from evalkit.distributed import replicas
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.sharded_models import refuse_sharded
from evalkit.distributed.sharding import Source, shard
from evalkit.evaluation.evaluate import RUN_OPTIONS, evaluation_of
from evalkit.evaluation.parts import drawing
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder
from evalkit.validator.local import Local
from evalkit.validator.result import StepResult
from evalkit.validator.snapshot import Task
from evalkit.workers.failure import Failure

T = TypeVar("T")


class Validator:
    """`describe` gives what is to be validated. It is asked now, and again at each `submit`."""

    def __init__(
        self,
        describe: Callable[[], Task],
        *,
        max_pending: int | None = 1,
        when_full: str = "wait",
        threads: int | None = None,
        distributed: bool = False,
    ) -> None:
        self.skipped: list[Any] = []  # the steps that were left out
        self._describe = describe
        self._may_skip = one_of("when_full", when_full, ("wait", "skip")) == "skip"
        head_start = max_pending is None and not self._may_skip
        most = 1 if max_pending is None else whole_number("max_pending", max_pending)
        threads = None if threads is None else whole_number("threads", threads)
        self._rounds = Rounds(Mailbox.next("validator")) if distributed else None
        self._unread = 0  # submissions; the same on every rank
        self._is_open, self._process = True, os.getpid()
        self._local: Local | None = None

        def start() -> None:
            self._local, task = Local(most, head_start), describe()
            weakref.finalize(self, _stop, self._local, self._process)
            self._local.start(task, threads or _spare_threads(task))

        try:
            self._on_rank_zero(start)
        except BaseException:
            _stop(self._local, self._process)
            raise

    def submit(self, step: Any, *, whole: bool = False) -> bool:
        """Copy all that the score depends on, and return. False if the step was skipped.

        With `whole`, it scores all of the data in place of the `subset`, and is never skipped.
        """

        def task() -> Task:
            usual = self._describe()
            return usual._replace(wanted=usual.wanted.of_all()) if whole else usual

        self._check_open()
        may_skip = self._may_skip and not whole
        taken = self._on_rank_zero(lambda: self._owned.submit(step, task, may_skip))
        self._unread += taken
        if not taken:
            self.skipped.append(step)
        if not taken and self._local is not None:
            warnings.warn(
                f"Step {step} is not validated, as the validator is still busy. To score every "
                "step, submit less often, or pass when_full='wait'.",
                EvalkitWarning,
                stacklevel=2,
            )
        return taken

    def finished(self) -> list[StepResult]:
        """The results that have come since the last call, in order. It never waits for one."""
        if self._rounds is not None and not self._unread:
            return []
        results: list[StepResult] = self._on_rank_zero(lambda: self._owned.finished(), _bare)
        self._unread -= len(results)
        return results

    def wait(self) -> list[StepResult]:
        """Wait for all that is pending, and give the results that have not been given yet."""
        self._on_rank_zero(lambda: self._owned.drain())
        return self.finished()

    def close(self) -> None:
        """Finish what is pending, and end the process. `finished` still gives those results."""
        if self._is_open:
            self._check_open()
            try:
                self._on_rank_zero(lambda: self._owned.drain())
            finally:
                self._is_open = False
                _stop(self._local, self._process)

    def __repr__(self) -> str:
        local = getattr(self, "_local", None)
        return local.tally.verdict if local else "The validator's report is on rank 0."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
            return
        self._is_open = False
        _stop(self._local, self._process)
        if self._rounds is not None:
            self._rounds.__exit__(kind, error, traceback)
        if self._local is not None and (failure := self._local.unreported()) is not None:
            error.add_note(f"Meanwhile, in the background: {failure}")

    def __reduce__(self) -> Any:
        """A copy belongs to no process. `predict` may be a method of the object that holds this."""
        return object.__new__, (type(self),), {"_process": None, "_is_open": True}

    @property
    def _owned(self) -> Local:
        assert self._local is not None
        return self._local

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise InputError("This BackgroundValidator belongs to the process that made it.")
        if not self._is_open:
            raise InputError("This BackgroundValidator is closed. Submit inside its `with` block.")

    def _on_rank_zero(
        self, action: Callable[[], T], for_others: Callable[[T], T] | None = None
    ) -> T:
        """Every rank gets its value, or its error."""
        rounds = self._rounds
        if rounds is None:
            return action()
        if not rounds.on_rank_zero:
            if isinstance(news := rounds.broadcast(None), Failure):
                raise news.error("On rank 0, the validator failed")
            return news
        try:
            value = action()
        except BaseException as error:
            rounds.broadcast(Failure.of(error))
            raise
        rounds.broadcast(for_others(value) if for_others else value)
        return value


class BackgroundValidator(Validator):
    """Validates a copy of the model in a process of its own, while training goes on.

    Each `submit` takes all that the model, the loader, the metrics and `predict` can reach, with
    the random state and torch's switches. For an EMA, pass the averaged model. A model inside DDP
    or `torch.compile` runs without that wrapper. Training is as it would be without validation,
    whereas a DataLoader in the foreground would draw from its random numbers.

    Leaving the `with` block waits for what is pending. After an error or Ctrl-C the process ends
    at once, and finished results stay. Printing it says what it won, or why it could not.

    Args:
        device: Where the copy runs: a spare GPU, the training GPU or "cpu". By default the model's.
        max_pending: How many submissions may be running or waiting. Each holds the weights once.
            By default one, and up to four more that come while the process starts, if they fit
            in a tenth of the free memory.
        when_full: Whether `submit` should then "wait", or "skip" that step, which joins `skipped`.
        threads: The copy's torch threads. By default the cores that training leaves, or up to half
            of all cores if it trains on a GPU.
        distributed: Rank 0 validates, and all ranks get each result from the same call. Every rank
            must then make the same calls.
        options: `predict`, `truth`, `count`, `settings`, `subset`, `seed`, `intervals`, `ids`,
            `groups`, `strategy`, `workers`, `prefetch` and `to_device`, as for `evaluate`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        loader: Iterable[Any],
        metrics: Metrics,
        *,
        device: str | torch.device | int | None = None,
        max_pending: int | None = None,
        when_full: str = "wait",
        threads: int | None = None,
        distributed: bool = False,
        **options: Any,
    ) -> None:
        refuse_sharded(model, "BackgroundValidator")
        super().__init__(
            lambda: task_of(model, loader, metrics, device=device, **options),
            max_pending=max_pending,
            when_full=when_full,
            threads=threads,
            distributed=distributed,
        )


def _stop(local: Local | None, owner: int) -> None:
    if local is not None and os.getpid() == owner:
        local.stop()


def _bare(results: list[StepResult]) -> list[StepResult]:
    return [StepResult.of(result, result.step, None) for result in results]


def task_of(
    model: Any,
    loader: Any,
    metrics: Any,
    *,
    device: Any = None,
    wanted: Wanted | None = None,
    **options: Any,
) -> Task:
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"The model must be a torch.nn.Module, not a {type(model).__name__}. Pass the module "
            "whose weights are to be validated, and any other code as predict=."
        )
    if isinstance(loader, Iterator):
        raise InputError(
            "The loader is a one-shot iterator. Pass the DataLoader itself, or a list."
        )
    if isinstance(metrics, AsyncEvaluator):
        raise InputError("The validator keeps its own pool. Pass the metrics, with strategy=.")
    for name in options:
        one_of("Each further option", name, (*RUN_OPTIONS, *drawing.OPTIONS))
    wanted = wanted or Wanted.taken_from(options)
    if not is_builder(metrics):
        MetricSet.of(metrics)
    # A loader that is split for training's ranks would give only a part of the data.
    loader = with_loader(loader, lambda it: it, on_ranks=True)
    source = Source(loader, False).indexed
    loader = shard(loader) if source is not None and source.is_split_by_torch() else loader
    inner = uncompiled(replicas.unwrapped(model))
    where = checked_device((device_of(inner) or "cpu") if device is None else device)
    return Task(evaluation_of(inner, loader, metrics, **options), model, where, {}, wanted)


def _spare_threads(task: Task) -> int:
    """Training keeps its own threads, since their number changes its rounding."""
    cores, ranks = usable_cores(), local_ranks()
    if getattr(device_of(task.evaluation.model), "type", "cpu") != "cpu":
        return max(1, min(cores // 2, cores - ranks))
    spare = cores - ranks * torch.get_num_threads()
    if spare < 1 and torch.get_num_threads() > 1:
        warnings.warn(
            f"Training has a thread on each of the {cores} cores, so the validator would slow it "
            f"down. Call torch.set_num_threads({max(1, cores * 2 // 3 // ranks)}) first, or pass "
            "threads=1 to go on as it is.",
            EvalkitWarning,
            stacklevel=6,
        )
    return max(1, spare)
