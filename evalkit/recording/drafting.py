"""Turns what a session has seen so far into a `Record`."""

import platform
import sys
from typing import Any

import numpy as np

from evalkit.base.machine import cpu_features, cpu_name, usable_cores
from evalkit.recording.instrument import Context, Draft, Instrument, warn_of_failure
from evalkit.recording.passes import FoundPass, Shapes, find_passes
from evalkit.recording.positions import Positions
from evalkit.timing.assemble import Assembly
from evalkit.timing.labels import LABELS, code_of
from evalkit.timing.record import BATCH, Batches, Label, Load, Machine, Pass, Record, Rows


def record_so_far(
    context: Context, instruments: list[Instrument], end: int, final: bool, facts: dict[str, Any]
) -> Record:
    recorder, shapes = context.recorder, Shapes(context.stacks)
    caller, passes = recorder.caller.rows(end), []
    try:
        passes = find_passes(context.log, context.training, shapes)
    except Exception as error:
        warn_of_failure("the validation passes", error)
    positions = Positions(passes, shapes, context.log, context.training, facts["entry"] == "script")
    _metrics_after_the_loop_are_compute(caller, passes)
    draft = Draft(end, final, caller, passes, positions, _batches(passes, caller))
    del caller
    for instrument in instruments:
        if instrument.working:
            with instrument.guarded():
                instrument.snapshot(draft)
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
    return Record(
        wall=(end - recorder.start) / 1e9,
        machine=_machine(),
        **assembly.fields(loads),
        **draft.fields,
        **facts,
        frames=context.stacks.frames(*positions.drivers_and_models()),
        repeats=tuple(draft.repeats),
        feeds=tuple(recorder.feeds),
        scoring=recorder.scoring,
        scores=recorder.scores,
        passes=tuple(map(_summary, passes)),
        batches=Batches(draft.batches),
    )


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


def _batches(passes: list[FoundPass], spans: Rows) -> Rows:
    if not passes:
        return _timed_batches(spans)
    tables = []
    for number, found in enumerate(passes):
        rows, loader = np.zeros(len(found.starts), BATCH), found.loader
        rows["validation"], rows["samples"] = number, found.calls[found.firsts, 3]
        rows["start"], rows["end"] = found.starts, [*found.starts[1:].tolist(), found.end]
        if loader is not None and isinstance(size := loader.batch_size, int):
            left = (loader.samples or 2**60) - size * np.arange(len(rows))
            rows["samples"] = np.clip(left, 0, size)
        tables.append(rows)
    return np.concatenate(tables)


def _timed_batches(spans: Rows) -> Rows:
    """Without a torch module, each explicit `predict` is a batch. Only the first are listed."""
    spans = spans[: 2**17]  # or the table would take as much memory as the spans

    def of(*phases: str) -> Rows:
        codes = np.flatnonzero(np.bincount(spans["label"])).tolist()
        wanted = [
            it for it in codes if LABELS[it].phase in phases and LABELS[it].source == "explicit"
        ]
        return spans[np.isin(spans["label"], wanted)]

    calls = np.sort(of("predict")["start"])
    rows = np.zeros(len(calls), BATCH)
    if len(calls):
        fetches = np.append(np.sort(of("data")["start"]), 2**62)
        rows["start"] = np.minimum(
            calls, fetches[np.searchsorted(fetches, np.append(0, calls[:-1]))]
        )
        rows["end"] = np.append(
            rows["start"][1:], of("predict", "truth", "accumulate")["end"].max()
        )
    return rows


def _summary(found: FoundPass) -> Pass:
    return Pass(len(found.starts), found.site, found.loader.length if found.loader else None)


def _machine() -> Machine:
    torch, python = sys.modules.get("torch"), platform.python_version()
    if torch is None or not hasattr(torch, "cuda"):
        return Machine(cpu_name(), usable_cores(), 1, python=python)
    gpu, features = "", cpu_features()
    if torch.cuda.is_initialized():  # tensor cores came with capability 7, and bf16 with 8
        gpu, major = torch.cuda.get_device_name(), torch.cuda.get_device_capability()[0]
        features = ("bf16",) * (major >= 8) + ("fp16", "channels_last") * (major >= 7)
    threads = torch.get_num_threads()
    return Machine(
        cpu_name(), usable_cores(), threads, gpu, str(torch.__version__), python, features
    )
