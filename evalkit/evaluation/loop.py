"""The timed loop of `evaluate`, in this process or on ranks of its own."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from evalkit.base.errors import BackgroundError, InputError
from evalkit.base.loader_wrappers import unwrap
from evalkit.base.random_state import RandomState
from evalkit.base.scores import headline
from evalkit.base.system.interrupts import interruptible, uninterrupted
from evalkit.batches.packing import copy_array, pack
from evalkit.batches.transfer import move_batch, send_to_device
from evalkit.changes.change import Call
from evalkit.changes.eval_mode import (
    autocasting,
    current_autocasts,
    device_of,
    on_device,
    restoring,
    set_eval_mode,
)
from evalkit.changes.settings import Settings, applied, changes_in
from evalkit.data.prefetcher import Prefetcher
from evalkit.data.producer import Limits
from evalkit.distributed import replicas
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.launcher import run_ranks
from evalkit.distributed.lockstep import Lockstep
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.rank import Rank, tell_launcher
from evalkit.distributed.sharded_models import is_sharded, refuse_sharded
from evalkit.distributed.sharding import Source, source_of
from evalkit.evaluation.auto_memory import choice_for
from evalkit.evaluation.batch_functions import Steps
from evalkit.evaluation.interruption import hand_over, score_so_far
from evalkit.evaluation.part import Part
from evalkit.evaluation.parts.tally import Tally
from evalkit.evaluation.parts.wrappers import peeking
from evalkit.evaluation.result import Result, result_of
from evalkit.pool.core import Pool
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.history import History
from evalkit.pool.metric_set import Metrics, MetricSet
from evalkit.pool.partial_result import sendable
from evalkit.pool.peeking import Snapshot
from evalkit.pool.strategies.serial import CPU
from evalkit.recording.across_ranks import with_every_rank
from evalkit.recording.session import Session
from evalkit.report.profile import Profile, record_of
from evalkit.timing.phases import LOADER_START, Phase, timed
from evalkit.timing.record import Record
from evalkit.timing.recorder import Active

_TO_DEVICE = Phase("data", "to device")
_REPORT_EVERY = 0.2  # seconds between updates of the progress bar

Report = Callable[[int, str], None]


@dataclass(frozen=True)
class Evaluation:
    """The checked arguments of `evaluate`."""

    model: Any
    batches: Iterable[Any]
    metrics: Metrics | AsyncEvaluator
    steps: Steps
    strategy: str
    workers: int | None
    prefetch: int
    to_device: bool
    settings: Settings  # `batches` already has its side of them
    distributed: bool = False
    presharded: bool = False
    sets_eval_mode: bool = True  # False where a framework's hooks have chosen the modes
    device: torch.device | None = None  # for a model that has no tensors to say where it is
    part: Part | None = None  # `batches` and `metrics` already are as it needs them
    history: dict[str, History] | None = None  # of the metrics; a run brings it up to date
    needs_scores: bool = True  # False for a few batches, which a metric may fail to compute on
    auto: bool = True  # False for a run so short that sampling it would cost more than it shows

    @uninterrupted()
    def run(self, report: Report | None, merge_profiles: bool = True) -> Result:
        model = replicas.unwrapped(self.model) if self.distributed else self.model
        device, session = device_of(model) or self.device, Session(self.auto, entry="evaluate")
        pool, final, tally, profile = None, Snapshot(), None, None
        try:
            with on_device(device), session as profile, contextlib.ExitStack() as owned:
                owned.enter_context(restoring(model, device))
                with interruptible():  # from here on, each undo is arranged before its step
                    if self.sets_eval_mode:
                        set_eval_mode(model)
                    pool = self._started_pool(owned)
                    tally = self._tally(owned)
                    try:
                        self._predict_all(model, device, pool, tally, report, owned)
                        final = self._computed(pool)
                    except KeyboardInterrupt:
                        final = score_so_far(pool)
                        raise
                    if tally is not None:
                        tally.finish()
        except KeyboardInterrupt as interrupt:
            if pool is not None and profile is not None:
                hand_over(self._result(final, profile, pool.metrics, tally, True), interrupt)
            raise
        with interruptible():
            if self.distributed and merge_profiles:
                profile = with_every_rank(profile)
            return self._result(final, profile, pool.metrics, tally, False)

    def _predict_all(
        self,
        model: Any,
        device: torch.device | None,
        pool: Pool,
        tally: Tally | None,
        report: Report | None,
        owned: contextlib.ExitStack,
    ) -> None:
        limit = self.part.wanted.time_limit if self.part else None
        lockstep = None
        if self.distributed:
            if is_sharded(model):
                if self.settings.channels_last or limit is not None:
                    refuse_sharded(model, "channels_last" if limit is None else "time_limit=")
                lockstep = Lockstep(model, device or CPU, owned)
            replicas.use_buffers_of_rank_zero(model, owned)
        moves = self.to_device and device is not None and device.type != "cpu"
        source = self._source(lockstep)
        source = tally.places.watched(source) if tally else source
        feed = self._feed(source, device if moves else None)
        owned.enter_context(contextlib.closing(feed))
        if tally and limit is not None:
            feed = tally.until(feed, limit)
        with applied(changes_in(self.settings), model, device or CPU, self.steps.output) as call:
            if lockstep is not None:
                call = lockstep.with_whole_outputs(call)
                feed = lockstep.in_turns(feed, call)
            self._loop(model, call, feed, pool, tally, report)

    def _computed(self, pool: Pool) -> Snapshot:
        with contextlib.nullcontext() if self.needs_scores else contextlib.suppress(Exception):
            return pool.compute("compute" if isinstance(self.metrics, AsyncEvaluator) else "last")
        return Snapshot()

    def _tally(self, owned: contextlib.ExitStack) -> Tally | None:
        if self.part is None:
            return None
        rounds = owned.enter_context(Rounds(Mailbox.next("tally"))) if self.distributed else None
        return Tally(self.part.wanted, self.part.draw, rounds)

    def _result(
        self, final: Snapshot, profile: Profile, metrics: MetricSet, tally: Tally | None, cut: bool
    ) -> Result:
        plain = result_of(final, profile, metrics, self.settings, complete=not cut)
        if self.part is None or tally is None:
            return plain
        return self.part.result(plain, tally.entries, cut)

    def _started_pool(self, owned: contextlib.ExitStack) -> Pool:
        if isinstance(self.metrics, AsyncEvaluator):
            pool = pool_of(self.metrics)
            pool.reset()
            owned.push(lambda kind, error, traceback: pool.give_up_epoch(error))
            return pool
        options: Any = {"strategy": self.strategy, "workers": self.workers}
        if self.strategy == "auto" and not self.distributed:
            options["choice"] = choice_for(self.model, self.metrics, self.batches, self.settings)
        pool = Pool(self.metrics, distributed=self.distributed, history=self.history, **options)
        owned.push(lambda kind, error, traceback: pool.abort(error))
        pool.start()
        return pool

    def _source(self, lockstep: Lockstep | None) -> Any:
        if not self.distributed:
            return self.batches
        source = source_of(self.batches, self.presharded)
        # A stream that splits itself gives the same to all parts of a tensor-parallel model.
        repeats = lockstep is not None and not lockstep.leads_its_group
        return (
            Source(iter(()), True)
            if repeats and source.presharded and source.indexed is None
            else source
        )

    def _feed(self, source: Any, device: torch.device | None) -> Any:
        """Each batch as it was loaded, and with it the model's inputs."""
        # A hand-written source may refill one buffer, while a thread or a GPU is still reading it.
        refills = not isinstance(unwrap(self.batches)[0], DataLoader | Sequence)

        def secured(batch: Any) -> Any:
            return pack(batch).map(copy_array).unpack() if refills else batch

        def stage(batch: Any) -> tuple[Any, Any]:
            batch = secured(batch)
            inputs = self.steps.inputs(batch)
            inputs, ready = send_to_device(inputs, device) if device else (inputs, lambda: None)
            return (batch, inputs), ready

        if self.prefetch:
            if self.distributed:  # the ranks compare their data now, where seeds can be fixed
                with LOADER_START:
                    source = iter(source)
            with Prefetcher(source, Limits(self.prefetch), stage) as ahead:
                yield from timed.batches(ahead)
            return
        for batch in timed.batches(source):
            inputs = self.steps.inputs(batch)
            if device is not None:
                with _TO_DEVICE:
                    inputs = move_batch(secured(inputs), device)
            yield batch, inputs

    def _loop(
        self,
        model: Any,
        call: Call,
        feed: Iterator[Any],
        pool: Pool,
        tally: Tally | None,
        report: Report | None,
    ) -> None:
        steps, report_at = self.steps, 0.0
        mode = getattr(model, "training", None)
        for done, (batch, inputs) in enumerate(feed, 1):
            with timed.predict:
                output = call(model, inputs)
            if done == 1 and steps.predict is not None:  # it may choose train mode itself
                mode = getattr(model, "training", None)
            if mode is False and model.training:
                raise InputError(
                    "The model was put in train mode during evaluate(), which changes the score. "
                    "If another thread is training it, evaluate a copy.deepcopy of the model."
                )
            with timed.truth:
                target = steps.target(batch)
                samples = steps.count(batch) if steps.count else None
            entry = tally and tally.entry(batch, output, target, samples)
            args: tuple[Any, ...] = output, target
            if entry and not isinstance(self.metrics, AsyncEvaluator):  # they are wrapped
                args += (entry.for_wrappers,)
            if entry and samples is None:
                samples = entry.samples(output, target)
            index = pool.update(args, {}, samples, None)
            if tally and entry:
                tally.entries[index] = entry
            del output, target, args
            if report is not None and time.monotonic() >= report_at:
                report_at = time.monotonic() + _REPORT_EVERY
                with peeking():
                    running = pool.peek()
                report(max(done, running.batches), headline(running.metrics))

    def run_on_ranks(self, devices: list[torch.device], report: Report | None) -> Result:
        if isinstance(self.batches, Iterator):
            raise InputError(
                "Every rank iterates the batches for itself, which an iterator does not allow. "
                "Pass the DataLoader, a list, or an object with __iter__."
            )
        random_state, reports = RandomState.current(), report is not None
        autocasts = current_autocasts()
        with uninterrupted(), Session(auto=False) as profile, interruptible():
            with timed.scorer_init:
                metrics = MetricSet.of(self.metrics)
            refuse_sharded(model := replicas.unwrapped(self.model), "devices=")
            shared = dataclasses.replace(
                self, model=model, metrics=metrics.templates, distributed=True
            )

            def on_rank(rank: Rank) -> tuple[Any, Record]:
                if isinstance(shared.model, torch.nn.Module):
                    shared.model.to(rank.device)
                if rank.index == 0:
                    random_state.restore()  # a shuffled loader gives the batches it would here
                tell = (lambda *news: tell_launcher(news)) if reports and not rank.index else None
                own = dataclasses.replace(shared, device=rank.device)
                with autocasting(autocasts):
                    result = own.run(tell, merge_profiles=False)
                if rank.index:
                    return None, record_of(result.profile)
                scores = dataclasses.replace(result, profile=Profile())
                return (scores, sendable(own.history or {})), record_of(result.profile)

            what = "The model, the batches or a metric"
            try:
                results = run_ranks(on_rank, what, devices, lambda news: report and report(*news))
            except BackgroundError:
                raise
            except InputError as error:  # they cannot be sent
                error.add_note(
                    "You can also build them on each rank, in a function that you pass to "
                    "evalkit.launch(), and there call evaluate(..., distributed=True)."
                )
                raise
            (final, history), first = results[0]
            if self.history is not None:
                self.history.update(history)
            for recorder in Active.recorders:
                recorder.scores, recorder.directions = first.scores, first.directions
                recorder.ranks += [(index, record) for index, (_, record) in enumerate(results)]
        return dataclasses.replace(final, profile=profile, settings=self.settings)
