"""Ways to make the model itself faster."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator

from evalkit.base.text import seconds, shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.causes import total
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.measured import Tried, tried
from evalkit.diagnosis.options import named
from evalkit.diagnosis.places import Place
from evalkit.timing.record import Frame, ModelCalls, Sample

_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d")
# The layers whose time is matrix products. Conv1D is GPT-2's linear layer.
_DENSE = (*_CONVOLUTIONS, "Linear", "Conv1D", "MultiheadAttention", "TransformerEncoderLayer")
_RECURRENT = ("LSTM", "GRU", "RNN")
SMALLEST_CALL = 0.003  # seconds; below this, a call is mostly overhead


def _by_layer(run: Analysis) -> dict[Frame | None, list[Sample]]:
    """The model's samples by the innermost running module, with what is below that module."""
    frames, layers = run.record.frames, defaultdict(list)
    for sample in (it for it in run.causes.others if it.phase == "predict"):
        depths = [
            at for at, index in enumerate(sample.stack) if frames[index].submodule is not None
        ]
        layer = frames[sample.stack[depths[-1]]] if depths else None
        layers[layer].append(
            Sample(sample.stack[depths[-1] + 1 :] if depths else (), "", sample.seconds)
        )
    return layers


def _time_in(run: Analysis, is_wanted: Callable[[Frame], bool]) -> float:
    """Of `run.model_seconds`, on a CPU."""
    spent = {it: total(samples) for it, samples in _by_layer(run).items()}
    within = sum(value for it, value in spent.items() if it and is_wanted(it))
    return run.model_seconds * within / (sum(spent.values()) or 1)


def _time_in_classes(run: Analysis, calls: ModelCalls, names: Container[str]) -> float:
    """On a GPU the host's samples cannot tell, so it is all or nothing."""
    if not run.record.machine.gpu:
        return _time_in(run, lambda it: it.function in names)
    sampled = (it.function for it in _by_layer(run) if it)
    has_them = any(it in names for it in calls.layers or sampled)
    return run.model_seconds - run.causes.once("predict") if has_them else 0.0


def time_in_layer(run: Analysis, names: Container[str]) -> float:
    return 0.0 if run.record.machine.gpu else _time_in(run, lambda it: it.submodule in names)


def large_model(run: Analysis) -> ModelCalls | None:
    calls = run.ledger.busiest
    large = calls and run.model_seconds / max(calls.calls, 1) >= SMALLEST_CALL
    return calls if large and run.model_seconds > 0.2 else None


def _is_advised(run: Analysis, trial: Tried, may_help: bool) -> bool:
    """Where there were trials, only they can tell. Such a change is as often slower."""
    if run.record.trial_seconds is None and not run.record.trials:
        return may_help and large_model(run) is not None
    return trial.seconds is not None and not trial.rules_out(run)


@rule("precision")
def precision(run: Analysis) -> Iterator[Finding]:
    calls, machine, trial = run.ledger.busiest, run.record.machine, tried(run, "precision")
    short = str(trial.value) or next((it for it in ("bf16", "fp16") if it in machine.features), "")
    if calls is None or not short:
        return
    dense = _time_in_classes(run, calls, _DENSE)
    fits = calls.dtype == "float32" and calls.device == ("cuda" if machine.gpu else "cpu")
    may_help = fits and dense > 0.4 * run.model_seconds and run.matters(dense / 2)
    if not _is_advised(run, trial, may_help and not calls.with_grad):
        return
    options = run.options.all_called("precision")
    in_float32 = [it for it in options if it.value in ("False", "32", "torch.float32")]
    other = "bf16" if short == "fp16" else "fp16|half"
    in_float32 = [it for it in in_float32 if not re.search(other, it.name)]
    option = min(in_float32, key=lambda it: short not in it.name, default=None)
    notes = [
        "So compare the scores.",
        "Its caller turns autocast off, so torch.autocast around that would do nothing."
        if calls.autocast_is_off
        else "",
        f"The program has an option for the precision, {named(option)}." if option else "",
    ]
    yield found(
        dense,
        f"{shortened(calls.model, 60)} takes {seconds(run.model_seconds)} in float32.",
        f"{'Run' if trial.seconds else 'Try'} it in {short}, which changes the outputs slightly.",
        " ".join(filter(None, notes)),
        at=run.blame.frame(calls.stack),
        fix=run.fixes.precision(short) or NoFix.NAMES,
        during=Place("predict"),
        changes_score=True,
        option=option,
        tier=Tier.UNTRIED,
        tried=trial,
        dense_seconds=dense,
        precision=short,
    )


@rule("memory-format")
def memory_format(run: Analysis) -> Iterator[Finding]:
    calls, machine, trial = run.ledger.busiest, run.record.machine, tried(run, "memory-format")
    if calls is None:
        return
    spent = _time_in_classes(run, calls, ["Conv2d"])
    fits = calls.channels_first and "channels_last" in machine.features
    fits &= not machine.gpu or calls.dtype != "float32"  # tensor cores need a short float
    if _is_advised(run, trial, fits and spent > run.ledger.validation / 2):
        yield found(
            spent,
            f"{shortened(calls.model, 60)} runs its convolutions in the default memory format.",
            "Use channels_last." if trial.seconds else "Try channels_last, which is often faster.",
            "If .view() then fails on an output, use .reshape().",
            at=run.blame.frame(calls.stack),
            fix=run.fixes.channels_last() or NoFix.NAMES,
            during=Place("predict"),
            tier=Tier.UNTRIED,
            tried=trial,
            convolution_seconds=spent,
        )


@rule("slow-layer")
def slow_layer(run: Analysis) -> Iterator[Finding]:
    yield from _slow_part(run)
    yield from _several_passes(run)


def _slow_part(run: Analysis) -> Iterator[Finding]:
    """A module, or a function that a `forward` calls, that is slow and is no matrix product."""
    layers, frames = _by_layer(run), run.record.frames
    whole = total(it for it in run.record.samples if it.phase == "predict")
    parts: Counter[tuple[Frame, str]] = Counter()
    for layer, samples in layers.items():
        if layer is None or layer.function in (*_DENSE, *_RECURRENT):
            continue
        for sample in samples:
            below = [frames[i] for i in sample.stack if not call_tree.is_plumbing(frames[i])]
            called = next(
                (it.function for it in below[1:] if "<" not in it.function.rpartition(".")[2]), ""
            )
            if called or layer.submodule:
                parts[layer, called] += sample.seconds  # type: ignore[assignment]
    for (layer, called), sampled in parts.most_common(1) if not run.record.machine.gpu else ():
        spent = run.model_seconds * sampled / whole
        if spent < 0.25 * run.ledger.validation or spent < 0.1:
            continue
        under = [it for it in layers[layer] if any(frames[i].function == called for i in it.stack)]
        inside = call_tree.hottest(under, frames)
        where = call_tree.name_of(layer)
        name = f"{called}, in {where}," if called else where
        deepest = inside[0].function if inside and inside[0].function != called else ""
        own = [
            frames[i] for it in under or layers[layer] for i in it.stack if not frames[i].library
        ]
        calls = run.ledger.busiest
        control = run.options.of(under or layers[layer])
        yield found(
            spent,
            (
                f"{shortened(name, 140)} takes {seconds(spent)} "
                f"of the model's {seconds(run.model_seconds)}.",
                control.sentence,
            ),
            "Speed that part up, or give it less to do, such as fewer candidates.",
            (f"Most of its time is in {shortened(deepest, 60)}. " if deepest else "")
            + "profile.tree() shows the rest.",
            fix=NoFix.EDIT,
            at=own[-1] if own else run.blame.frame(calls.stack if calls else ()),
            option=control.option,
            tier=Tier.OPEN,
            layer=layer.submodule or layer.function,
            part=called,
            inside=deepest,
            spent=spent,
        )


def _several_passes(run: Analysis) -> Iterator[Finding]:
    """Mirroring and sliding windows call the model again. Beams repeat each sample's row."""
    record, calls = run.record, run.ledger.busiest
    if calls is None or record.batches is None or not all(it.expected for it in record.passes):
        return
    samples = int(record.batches.rows["samples"].sum()) or 1
    generates = any(record.frames[i].function.endswith("generate") for i in calls.stack)
    generates |= calls.decoding is not None
    if calls.decoding and not calls.is_a_step:
        times = calls.decoding.rows / (calls.most_rows or 1)
    elif generates:
        times = calls.rows / max(calls.calls, 1) / (run.batch_size or 1)
    else:
        same = [it for it in record.model_calls if it.model == calls.model and not it.repeats]
        times = sum(it.rows for it in same) / samples if calls.calls > run.ledger.batches else 0
    spent = run.model_seconds * ((calls.decoding and calls.decoding.share) or 1)
    if times >= 1.9 and run.matters(stake := spent * (1 - 1 / times)):
        bounds = (it for it in run.options.around_the_model("bound") if it.value == f"{times:.0f}")
        option = next(bounds, None) or run.options.with_value("passes", round(times))
        name = option.name if option else ""
        on = (
            it
            for it in run.options.all_called("passes")
            if it.value not in ("", "False", "0", "0.0", "1")
        )
        option = option or next(on, None)
        name = "generation_num_beams" if generates and run.fixes.framework == "trainer" else name
        yield found(
            stake,
            f"Each sample goes through {shortened(calls.model, 60)} {times:.0f} times"
            + (", once for each beam." if generates else ", as with sliding windows or mirroring."),
            "While you train, validate with fewer beams."
            if generates
            else "While you train, validate with less overlap, or without test-time augmentation.",
            (f"It is now {named(option)}. " if option else "")
            + "That changes the score, so keep the full setting for the final one.",
            at=run.blame.frame(calls.stack),
            fix=f"{name}=1" if name else NoFix.OPTION,
            during=Place("predict"),
            option=option,
            tier=Tier.OPEN,
            changes_score=True,
            passes=times,
        )
