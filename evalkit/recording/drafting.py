"""Turns what a session has seen so far into a `Record`."""

import contextlib
import platform
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from evalkit.base.libraries import PRELOADABLE, within
from evalkit.base.system.machine import cpu_features, cpu_name, local_ranks, usable_cores
from evalkit.diagnosis.ledger import Ledger
from evalkit.recording.batch_times import batches_of, widen
from evalkit.recording.instrument import Context, Draft, Instrument, warn_of_failure
from evalkit.recording.loop_log import LoaderPass
from evalkit.recording.passes import FoundPass, Shapes, find_passes
from evalkit.recording.positions import Positions
from evalkit.timing.assemble import Assembly
from evalkit.timing.labels import LABELS, code_of
from evalkit.timing.record import (
    Batches,
    Costs,
    Label,
    Load,
    Machine,
    Pass,
    Record,
    Rows,
    Sample,
)
from evalkit.workers.costs import costs_here

_GPU_FEATURES = {"bf16": 8, "fp16": 7, "channels_last": 7}  # the first CUDA capability with each


def record_so_far(
    context: Context,
    instruments: list[Instrument],
    end: int,
    error: BaseException | None,
    facts: dict[str, Any],
) -> Record:
    recorder, shapes = context.recorder, Shapes(context.stacks)
    caller, passes, final = recorder.caller.rows(end), [], not facts["is_snapshot"]
    try:
        passes = find_passes(context.log, context.training, shapes)
    except Exception as failure:
        warn_of_failure("the validation passes", failure)
    positions = Positions(passes, shapes, context.log, context.training, facts["entry"] == "script")
    _metrics_after_the_loop_are_compute(caller, passes)
    draft = Draft(end, final, caller, passes, positions, batches_of(passes, caller), error)
    del caller
    for instrument in sorted(instruments, key=lambda it: (not it.goes_first, it.goes_last)):
        if instrument.working:
            with instrument.guarded():
                instrument.snapshot(draft)
    widen(draft)
    assembly = Assembly(recorder.lanes[:], recorder.start)
    for track in recorder.tracks[:]:
        assembly.add(track, draft.caller if track is recorder.caller else track.rows(end))
        if final:
            track.clear()
    del draft.caller
    if draft.sampled is not None:
        assembly.add_sampled(draft.sampled, end - recorder.start)
    for index, record in recorder.ranks:
        assembly.add_rank(index, record, facts["started"])
    for column in ("start", "end"):
        draft.batches[column] -= recorder.start
    loads = (Load(code, draft.cores[code], draft.gil.get(code)) for code in sorted(draft.cores))
    record = Record(
        wall=(end - recorder.start) / 1e9,
        machine=_machine(context.devices.used),
        **assembly.fields(loads),
        **draft.fields,
        **facts,
        frames=context.stacks.frames(*positions.drivers_and_models()),
        repeats=tuple(draft.repeats),
        feeds=tuple(recorder.feeds),
        faster=recorder.faster() if recorder.faster else None,
        scoring=recorder.scoring,
        costs=_costs(context),
        scores={name: float(it) for name, it in recorder.scores.items()},
        directions=recorder.directions,
        passes=tuple(map(_summary, passes)),
        batches=Batches(draft.batches),
    )
    return replace(record, samples=_scaled_samples(record)) if record.samples else record


def _scaled_samples(record: Record) -> tuple[Sample, ...]:
    """To each phase's time in the ledger, as chance gives one phase too many of them."""
    spent, seen = Ledger(record).seconds, defaultdict[str, float](float)
    for sample in record.samples:
        seen[sample.phase] += sample.seconds
    scales = {phase: spent.get(phase, 0.0) / (total or 1) for phase, total in seen.items()}
    return tuple(replace(it, seconds=it.seconds * scales[it.phase]) for it in record.samples)


def _metrics_after_the_loop_are_compute(spans: Rows, passes: list[FoundPass]) -> None:
    starts, ends = np.array([(-1, -1), *((it.start, it.end) for it in passes)], np.int64).T
    for code in np.flatnonzero(np.bincount(spans["label"])).tolist() if passes else ():
        if (label := LABELS[code]).phase == "accumulate" and label.source == "recognised":
            times = spans["start"][spans["label"] == code]
            last = np.searchsorted(starts, times, side="right") - 1
            few = len(times) < sum(len(it.starts) for it in passes)
            if few and not (times <= ends[last]).any():
                spans["label"][spans["label"] == code] = code_of(
                    Label("compute", label.name, label.source)
                )


def _summary(found: FoundPass) -> Pass:
    loader = found.loader or LoaderPass(0)
    size = loader.batch_size if type(loader.batch_size) is int else 0
    return Pass(
        len(found.starts),
        found.site,
        loader.length,
        size,
        loader.collates,
        loader.drops_last,
        found.reads_ahead,
        loader.name,
    )


def _costs(context: Context) -> Costs | None:
    """The metrics' libraries are those of a pool, or else those that the sampler saw."""
    scoring, functions = context.recorder.scoring, [it.function for it in context.stacks.points[:]]
    names = [it.module for it in functions if it.in_metric_library]
    names += scoring.kinds.values() if scoring else ()
    with contextlib.suppress(OSError):  # no descriptor is left
        return costs_here(name for name in names if within(name, PRELOADABLE))
    return None


def _machine(devices: tuple[str, ...]) -> Machine:
    if TYPE_CHECKING:
        import torch
    else:
        torch = sys.modules.get("torch")
    python = platform.python_version()
    if not hasattr(torch, "cuda"):
        return Machine(cpu_name(), usable_cores(), 1, python=python)
    gpu, features, spare = "", cpu_features(), 0
    if devices and devices[0].startswith("cuda"):
        gpu, (major, _) = (
            torch.cuda.get_device_name(devices[0]),
            torch.cuda.get_device_capability(devices[0]),
        )
        features = tuple(name for name, since in _GPU_FEATURES.items() if major >= since)
        spare = max(0, torch.cuda.device_count() - max(local_ranks(), len(devices)))
    elif devices:
        gpu, features = devices[0], ()
    threads = torch.get_num_threads()
    return Machine(
        cpu_name(), usable_cores(), threads, gpu, str(torch.__version__), python, features, spare
    )
