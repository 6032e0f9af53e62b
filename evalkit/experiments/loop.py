"""The timed loop of `evaluate`, in this process or on ranks of its own."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from evalkit.base.errors import InputError
from evalkit.base.interrupts import interruptible, uninterrupted
from evalkit.base.loaders import unwrap
from evalkit.base.random_state import RandomState
from evalkit.base.scores import headline
from evalkit.batches.packing import copy_array, pack
from evalkit.batches.transfer import move_batch, send_to_device
from evalkit.distributed import replicas
from evalkit.distributed.launcher import run_ranks
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.rank import Rank, tell_launcher
from evalkit.distributed.sharding import source_of
from evalkit.experiments.batch_functions import Steps, device_of
from evalkit.experiments.eval_mode import current_autocasts, on_device, restoring, set_eval_mode
from evalkit.experiments.result import Result
from evalkit.feeding.prefetcher import Prefetcher
from evalkit.feeding.producer import Limits
from evalkit.pool.core import Pool
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics, MetricSet
from evalkit.pool.peeking import Snapshot
from evalkit.recording.session import Session, profiling
from evalkit.report.profile import Profile, record_of
from evalkit.timing.assemble import with_ranks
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
    distributed: bool
    presharded: bool
    device: torch.device | None = None  # for a model that has no tensors to say where it is

    @uninterrupted()
    def run(self, report: Report | None, merge_profiles: bool = True) -> Result:
        model = replicas.unwrapped(self.model) if self.distributed else self.model
        device = device_of(model) or self.device
        moves = self.to_device and device is not None and device.type != "cpu"
        with (
            on_device(device),
            Session(entry="evaluate") as profile,
            contextlib.ExitStack() as owned,
        ):
            owned.enter_context(restoring(model, device))
            feed = owned.enter_context(contextlib.closing(self._feed(device if moves else None)))
            with interruptible():  # from here on, each undo is arranged before its step
                set_eval_mode(model)
                pool = self._started_pool(owned)
                if self.distributed:
                    replicas.use_buffers_of_rank_zero(model, owned)
                self._loop(model, feed, pool, report)
                reused = isinstance(self.metrics, AsyncEvaluator)
                final = pool.compute("compute" if reused else "last")
        if self.distributed and merge_profiles:
            with interruptible():
                profile = _merged_on_rank_zero(profile)
        return Result(final.metrics, final.samples, final.batches, profile, pool.metrics.exact)

    def _started_pool(self, owned: contextlib.ExitStack) -> Pool:
        if isinstance(self.metrics, AsyncEvaluator):
            pool = pool_of(self.metrics)
            pool.reset()
            owned.push(lambda kind, error, traceback: pool.give_up_epoch(error))
            return pool
        options: Any = {"strategy": self.strategy, "workers": self.workers}
        pool = Pool(self.metrics, distributed=self.distributed, **options)
        owned.push(lambda kind, error, traceback: pool.abort(error))
        pool.start()
        return pool

    def _feed(self, device: torch.device | None) -> Any:
        """Each batch as it was loaded, and with it the model's inputs."""
        source: Any = source_of(self.batches, self.presharded) if self.distributed else self.batches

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

    def _loop(self, model: Any, feed: Iterator[Any], pool: Pool, report: Report | None) -> None:
        steps, report_at = self.steps, 0.0
        mode = getattr(model, "training", None)
        for done, (batch, inputs) in enumerate(feed, 1):
            with timed.predict:
                output = steps.output(model, inputs)
            if done == 1 and steps.predict is not None:  # it may choose train mode itself
                mode = getattr(model, "training", None)
            if mode is False and model.training:
                raise InputError(
                    "The model was put in train mode during evaluate(), which changes the score. "
                    "If another thread is training it, evaluate a copy.deepcopy of the model."
                )
            with timed.truth:
                target = steps.target(batch)
            pool.update((output, target), {}, steps.count(batch) if steps.count else None, None)
            del output, target
            if report is not None and time.monotonic() >= report_at:
                report_at = time.monotonic() + _REPORT_EVERY
                # A running score would make the host wait for the device.
                running = Snapshot() if pool.strategy.on_device else pool.peek()
                report(max(done, running.batches), headline(running.metrics))

    def run_on_ranks(self, devices: list[torch.device], report: Report | None) -> Result:
        if isinstance(self.batches, Iterator):
            raise InputError(
                "Every rank iterates the batches for itself, which an iterator does not allow. "
                "Pass the DataLoader, a list, or an object with __iter__."
            )
        random_state, reports = RandomState.current(), report is not None
        autocasts = current_autocasts()
        with uninterrupted(), profiling(auto=False) as profile, interruptible():
            with timed.scorer_init:
                metrics = MetricSet.of(self.metrics)
            model = replicas.unwrapped(self.model)
            shared = dataclasses.replace(
                self, model=model, metrics=metrics.templates, distributed=True
            )

            def on_rank(rank: Rank) -> tuple[Snapshot | None, Record]:
                if isinstance(shared.model, torch.nn.Module):
                    shared.model.to(rank.device)
                if rank.index == 0:
                    random_state.restore()  # a shuffled loader gives the batches it would here
                tell = (lambda *news: tell_launcher(news)) if reports and not rank.index else None
                own = dataclasses.replace(shared, device=rank.device)
                with contextlib.ExitStack() as modes:
                    for kind, dtype in autocasts.items():
                        modes.enter_context(torch.autocast(kind, dtype))
                    result = own.run(tell, merge_profiles=False)
                scores = Snapshot(result.metrics, result.samples, result.batches)
                return None if rank.index else scores, record_of(result.profile)

            what = "The model, the batches or a metric"
            try:
                results = run_ranks(on_rank, what, devices, lambda news: report and report(*news))
            except InputError as error:
                error.add_note(
                    "You can also build them on each rank, in a function that you pass to "
                    "evalkit.launch(), and there call evaluate(..., distributed=True)."
                )
                raise
            final = results[0][0]
            for recorder in Active.recorders:
                recorder.scores = results[0][1].scores
                recorder.ranks += [(index, record) for index, (_, record) in enumerate(results)]
        assert final is not None
        return Result(final.metrics, final.samples, final.batches, profile, metrics.exact)


def _merged_on_rank_zero(profile: Profile) -> Profile:
    box = Mailbox.next("profile")
    if box.rank:
        box.put(str(box.rank), record_of(profile))
        return profile
    others = [(rank, box.receive(str(rank), sender=rank)) for rank in range(1, box.world_size)]
    return Profile(with_ranks(record_of(profile), others))
