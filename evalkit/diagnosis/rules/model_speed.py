"""Ways to make the model itself faster."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from evalkit.base.text import megabytes, seconds, shortened
from evalkit.diagnosis import call_tree
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, found, rule
from evalkit.timing.record import Frame, ModelCalls, Sample

_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d")
# The layers whose time is matrix products. Conv1D is GPT-2's linear layer.
_DENSE = (*_CONVOLUTIONS, "Linear", "Conv1D", "MultiheadAttention", "TransformerEncoderLayer")
_RECURRENT = ("LSTM", "GRU", "RNN")
_SMALLEST_CALL = 0.003  # seconds; below this, a call is mostly overhead


def _by_layer(run: Analysis) -> dict[Frame | None, list[Sample]]:
    """The model's samples by the innermost running module, with what is below that module."""
    frames, layers = run.record.frames, defaultdict(list)
    for sample in (it for it in run.record.samples if it.phase == "predict"):
        depths = [
            at for at, index in enumerate(sample.stack) if frames[index].submodule is not None
        ]
        layer = frames[sample.stack[depths[-1]]] if depths else None
        layers[layer].append(
            Sample(sample.stack[depths[-1] + 1 :] if depths else (), "", sample.seconds)
        )
    return layers


def _time_in(run: Analysis, kinds: tuple[str, ...]) -> float:
    """Of `run.model_seconds`. On a GPU the host's samples cannot tell, so it is a guess."""
    spent = {it: sum(s.seconds for s in samples) for it, samples in _by_layer(run).items()}
    within = sum(value for it, value in spent.items() if it and it.function in kinds)
    if run.record.machine.gpu:
        return 0.8 * run.model_seconds if within else 0.0
    return run.model_seconds * within / (sum(spent.values()) or 1)


@rule("padding")
def padding(run: Analysis) -> Iterator[Finding]:
    padded = [(it, it.padding) for it in run.record.model_calls if it.padding and it.padding.padded]
    if not padded:
        return
    calls, tokens = max(padded, key=lambda it: it[0].seconds)
    # A decoder that is run token by token has no mask of its own, and is padded as its encoder is.
    share = sum(it.seconds for it, _ in padded) / (
        sum(it.seconds for it in run.record.model_calls) or 1
    )
    wasted = 1 - tokens.if_sorted / tokens.padded
    if wasted < 0.2 or not run.matters(gain := run.model_seconds * share * wasted):
        return
    fixed = tokens.to_longest < 0.9 * tokens.padded
    yield found(
        gain,
        f"{1 - tokens.real / tokens.padded:.0%} of the tokens that "
        f"{shortened(calls.model, 60)} gets are padding.",
        "Pad each batch only to its longest sequence, and sort the samples by length."
        if fixed
        else "Sort the samples by length, so that each batch has similar lengths.",
        f"That leaves {1 - wasted:.0%} of the tokens.",
        at=run.blame.frame(calls.stack),
        fix="padding='longest'" if fixed else run.fixes.sort_by_length(),
        change=("sort_by", None),
        padding_share=1 - tokens.real / tokens.padded,
        tokens_left=1 - wasted,
        fixed_length=fixed,
    )


def has_small_batches(run: Analysis) -> bool:
    batches, loop = run.ledger.batches, run.ledger.stages()["in"]
    small = 0 < run.batch_size <= 32 and batches >= 100 and loop / batches < _SMALLEST_CALL
    return small and run.matters(loop) and loop > 0.1


@rule("small-batches")
def small_batches(run: Analysis) -> Iterator[Finding]:
    if has_small_batches(run) and (calls := run.ledger.busiest):
        batches, loop, size = run.ledger.batches, run.ledger.stages()["in"], round(run.batch_size)
        fix = run.fixes.change("batch_size", advised := 128 if size < 16 else 256)
        yield found(
            0.8 * loop,
            f"The loop runs {batches:,} batches of {size}, at {seconds(loop / batches)} each.",
            f"Use larger batches, such as {fix}.",
            "At this size, most of the time is the fixed cost of each call.",
            estimate="The saving is an estimate.",
            at=run.blame.frame(calls.stack),
            fix=fix,
            batches=batches,
            batch_size=size,
            advised_size=advised,
            change=("batch_size", advised),
        )


def _large_model(run: Analysis) -> ModelCalls | None:
    calls = run.ledger.busiest
    large = calls and run.model_seconds / max(calls.calls, 1) >= _SMALLEST_CALL
    return calls if large and run.model_seconds > 0.2 else None


@rule("large-batches")
def large_batches(run: Analysis) -> Iterator[Finding]:
    """The allocator keeps small blocks for reuse, and asks the system afresh for each large one."""
    calls, share, memory = _large_model(run), run.record.system_share, run.record.memory
    if calls is None or calls.device != "cpu" or memory is None or memory.host_peak < 1e9:
        return
    sizes = run.record.batches.rows["samples"].tolist() if run.record.batches else []
    size, each = max(sizes, default=0), calls.seconds / calls.calls
    if (
        size >= 16
        and each > 0.25
        and share > 0.15
        and run.matters(gain := share * run.model_seconds)
    ):
        fix = run.fixes.change("batch_size", advised := 8 if size >= 32 else 4)
        yield found(
            gain,
            (
                f"{shortened(calls.model, 60)} runs batches of {size} on the CPU, where "
                f"{share:.0%} of its time goes to the operating system.",
                "That is usually the cost of fresh memory, which peaks at "
                f"{megabytes(memory.host_peak)}.",
            ),
            f"Use smaller batches, such as {fix}.",
            estimate="The saving is an estimate.",
            at=run.blame.frame(calls.stack),
            fix=fix,
            system_share=share,
            batch_size=size,
            advised_size=advised,
            change=("batch_size", advised),
        )


@rule("precision")
def precision(run: Analysis) -> Iterator[Finding]:
    calls, features = _large_model(run), run.record.machine.features
    short = next((it for it in ("bf16", "fp16") if it in features), None)
    if calls is None or short is None or calls.dtype != "float32":
        return
    if calls.device != ("cuda" if run.record.machine.gpu else "cpu"):
        return
    # With few rows at a time, a layer waits for its weights, and casting them costs as much.
    dense = _time_in(run, _DENSE)
    if dense > 0.4 * run.model_seconds and run.matters(gain := 0.4 * dense):
        fix = run.fixes.change("precision", short, calls.device)
        yield found(
            gain,
            f"{shortened(calls.model, 60)} spends {seconds(dense)} on matrix products in float32.",
            f"Run it in {short}, which this hardware has instructions for.",
            f"Use `{fix}`. It changes the outputs slightly, so compare the scores.",
            estimate="The 40% saving is an estimate.",
            at=run.blame.frame(calls.stack),
            fix=fix,
            changes_score=True,
            dense_seconds=dense,
            precision=short,
            change=("precision", short),
        )


@rule("memory-format")
def memory_format(run: Analysis) -> Iterator[Finding]:
    calls = _large_model(run)
    if (
        calls is None
        or not calls.channels_first
        or "channels_last" not in run.record.machine.features
    ):
        return
    if run.record.machine.gpu and calls.dtype == "float32":  # tensor cores need a short float
        return
    if run.matters(gain := 0.2 * (spent := _time_in(run, ("Conv2d",)))):
        fix = run.fixes.change("channels_last", True)
        yield found(
            gain,
            f"{shortened(calls.model, 60)} spends {seconds(spent)} on convolutions "
            "in the default memory format.",
            "Use channels_last, which is often faster on this hardware.",
            f"Use `{fix}`.",
            estimate="The 20% saving is an estimate.",
            at=run.blame.frame(calls.stack),
            fix=fix,
            convolution_seconds=spent,
            change=("channels_last", True),
        )


@rule("slow-layer")
def slow_layer(run: Analysis) -> Iterator[Finding]:
    yield from _slow_part(run)
    yield from _several_passes(run)


def _slow_part(run: Analysis) -> Iterator[Finding]:
    """A module, or a function that a `forward` calls, that is slow and is no matrix product."""
    layers, frames = _by_layer(run), run.record.frames
    total = sum(sample.seconds for samples in layers.values() for sample in samples)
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
        spent = run.model_seconds * sampled / total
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
        yield found(
            0.8 * spent,
            f"{shortened(name, 140)} takes {seconds(spent)} "
            f"of the model's {seconds(run.model_seconds)}.",
            "Speed that part up, or give it less to do, such as fewer candidates.",
            (f"Most of its time is in {shortened(deepest, 60)}. " if deepest else "")
            + "profile.tree() shows the rest.",
            at=own[-1] if own else run.blame.frame(calls.stack if calls else ()),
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
    if generates:
        times = calls.rows / max(calls.calls, 1) / (run.batch_size or 1)
    else:
        same = [it for it in record.model_calls if it.model == calls.model and not it.repeats]
        times = sum(it.rows for it in same) / samples if calls.calls > run.ledger.batches else 0
    if times >= 1.9 and run.matters(gain := run.model_seconds * min(0.5, 1 - 1 / times)):
        beams = "generation_num_beams" if run.fixes.framework == "trainer" else "num_beams"
        yield found(
            gain,
            f"Each sample goes through {shortened(calls.model, 60)} {times:.0f} times"
            + (", once for each beam." if generates else ", as with sliding windows or mirroring."),
            "While you train, validate with fewer beams."
            if generates
            else "While you train, validate with less overlap, or without test-time augmentation.",
            "That changes the score, so keep the full setting for the final one.",
            at=run.blame.frame(calls.stack),
            fix=f"{beams}=1" if generates else "",
            changes_score=True,
            passes=times,
        )
