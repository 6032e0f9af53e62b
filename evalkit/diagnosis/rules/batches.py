"""What is in the model's batches: too few samples, too many, or padding."""

from collections.abc import Iterator

from evalkit.base.text import megabytes, seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.measured import Tried, seconds_of, tried
from evalkit.diagnosis.options import is_for_validation, named
from evalkit.diagnosis.rules.model_speed import SMALLEST_CALL, large_model, time_in_layer
from evalkit.timing.phases import Wait
from evalkit.timing.record import TRAINING, ModelCalls, Option

_MOST = 0.75  # of the loop. Larger batches shorten all of it, and a trial sees only the model.
_SHOWS = {
    "no mask": "That may change the score, as the model gets no mask.",
    "no positions": "That may change the score, as padding on the left moves the positions.",
}


def resized(run: Analysis, option: Option | None, size: int) -> tuple[str, str, str]:
    """The fix, a clause that gives it, and what else there is to say."""
    fix = run.fixes.setting("batch_size", size) or (f"{option.name}={size}" if option else "")
    more = f"It is now {named(option)}." if option else ""
    if option and run.ledger.seconds.get(TRAINING) and not is_for_validation(option):
        more += " Change it only for validation."
    if _check(run):
        more += " A mean of each batch's own score moves with the batch size."
    if _drops_samples(run):
        more += " Set drop_last=False too, or the score is of other samples."
    return fix, f"such as {fix or size}", more.strip()


def _check(run: Analysis) -> str:
    """A loop that evalkit does not score may average its batches' scores, which is not seen."""
    return "" if run.record.scoring else ", and check the score"


def _in_samples(trial: Tried, calls: ModelCalls, size: int) -> int:
    """A trial counts rows, and a sample may have several."""
    return -(-int(trial.value or 0) // max(calls.most_rows // (size or 1), 1))


def _drops_samples(run: Analysis) -> bool:
    return any(it.drops_last for it in run.record.passes)


def _collates(run: Analysis) -> bool:
    return any(it.collates for it in run.record.passes)


def has_small_batches(run: Analysis) -> bool:
    """Whether the loop is mostly the fixed cost of each batch."""
    batches, loop = run.ledger.batches, _loop(run)
    small = 0 < run.batch_size <= 32 and batches >= 100 and loop / batches < SMALLEST_CALL
    decodes = any(it.decoding or it.carries_state for it in run.record.model_calls)
    is_no_faster = (tried(run, "small-batches").speedup or 2) <= 1
    return small and run.matters(loop) and loop > 0.1 and not (decodes or is_no_faster)


def _loop(run: Analysis) -> float:
    return run.ledger.stages()["in"] - sum(map(run.causes.explain, ("predict", "accumulate")))


@rule("small-batches")
def small_batches(run: Analysis) -> Iterator[Finding]:
    trial, calls, loop = tried(run, "small-batches"), run.ledger.busiest, _loop(run)
    is_overhead = has_small_batches(run)
    if (
        calls is None
        or run.record.shortage
        or not (is_overhead or run.matters(trial.seconds or 0.0))
    ):
        return
    (size, option), batches = run.size_of(calls), run.ledger.batches
    advised = _in_samples(trial, calls, size) or (128 if size < 16 else 256)
    if is_overhead and trial.replayed < _MOST * loop:
        trial, advised = trial._replace(seconds=None), max(advised, 128)
    fix, such_as, more = resized(run, option, advised)
    is_the_users = option is None or option.owner == "DataLoader"  # a library pads by itself
    if size == 1 and is_the_users:
        more += " Check that the loop does not count on one sample, as .item() does."
    if size == 1 and calls.is_ragged and is_the_users and not _collates(run):
        fix, such_as = "", f"{such_as}, and pad the samples of each to one length"
    yield found(
        loop,
        f"The loop runs {batches:,} batches of {size}, at {seconds(loop / (batches or 1))} each.",
        f"Use larger batches, {such_as}{_check(run)}.",
        more,
        at=run.blame.frame(calls.stack),
        fix=fix or (NoFix.EDIT if option else NoFix.OPTION),
        option=option,
        changes_score=_drops_samples(run),
        tried=trial,
        batches=batches,
        batch_size=size,
        advised_size=advised,
    )


@rule("large-batches")
def large_batches(run: Analysis) -> Iterator[Finding]:
    """The allocator keeps small blocks for reuse, and asks the system afresh for each large one."""
    calls, share, memory = large_model(run), run.record.system_share, run.record.memory
    trial, raced = tried(run, "large-batches"), tried(run, "small-batches").speedup
    if calls is None or calls.carries_state or trial.rules_out(run) or raced:
        return
    size, option = run.size_of(calls)
    is_large = size >= 16 and calls.seconds / calls.calls > 0.25 and calls.device == "cpu"
    pays_the_system = share > 0.15 and memory is not None and memory.host_peak > 1e9
    if not (
        trial.seconds or (is_large and pays_the_system and run.matters(share * run.model_seconds))
    ):
        return
    fix, such_as, more = resized(
        run, option, advised := _in_samples(trial, calls, size) or (8 if size >= 32 else 4)
    )
    why, model = "", shortened(calls.model, 60)
    if pays_the_system and memory is not None:
        why = (
            f"The operating system takes {share:.0%} of that, which is usually the cost of fresh "
            f"memory. That peaks at {megabytes(memory.host_peak)}."
        )
    yield found(
        share * run.model_seconds,
        (
            f"{model} takes {seconds(run.model_seconds)} for batches of {size}.",
            why,
        ),
        f"Use smaller batches, {such_as}{_check(run)}.",
        more,
        at=run.blame.frame(calls.stack),
        fix=fix or NoFix.OPTION,
        option=option,
        changes_score=_drops_samples(run),
        tried=trial,
        system_share=share,
        batch_size=size,
        advised_size=advised,
    )


@rule("padding")
def padding(run: Analysis) -> Iterator[Finding]:
    every, trial = enumerate(run.record.model_calls), tried(run, "padding")
    padded = [(seconds_of(run, [at]), it, it.padding) for at, it in every if it.padding]
    padded = [it for it in padded if it[2].padded and not (it[1].is_a_step or it[1].carries_state)]
    if not padded or trial.rules_out(run):
        return
    _, calls, tokens = max(padded, key=lambda it: it[0])
    left = tokens.if_sorted / tokens.padded
    stake = sum(spent * (1 - it.if_sorted / it.padded) for spent, _, it in padded)
    if not trial.seconds and (left > 0.8 or tokens.is_packed or not run.matters(stake)):
        return
    fixed = tokens.to_longest < 0.9 * tokens.padded
    stacks = any(it.batch_size and not it.collates for it in run.record.passes)
    come_padded = fixed or (tokens.width and stacks)
    option = run.options.with_value("length", tokens.width) if come_padded else None
    shows = "" if trial.seconds else _SHOWS.get(tokens.shows, "")
    if calls.lacks_targets or _drops_samples(run):
        why = (
            "the batches have no targets to go with it" if calls.lacks_targets else "drop_last=True"
        )
        shows = shows or f"The new order may change the score, as {why}."
    advice = "Sort the samples by length, so that each batch has similar lengths."
    if come_padded:
        advice = "Pad each batch only to its longest sequence, and sort the samples by length."
    yield found(
        stake,
        (
            f"{1 - tokens.real / tokens.padded:.0%} of the tokens that "
            f"{shortened(calls.model, 60)} gets are padding.",
            f"{named(option)} sets their length." if option else "",
        ),
        f"{advice} {shows}".rstrip(),
        f"Sorting leaves {left:.0%} of the tokens. Take the targets from the sorted batches too.",
        at=run.blame.frame(calls.stack),
        fix=NoFix.EDIT if come_padded else run.fixes.sort_by_length() or NoFix.NAMES,
        changes_score=bool(shows),
        option=option,
        tried=trial,
        padding_share=1 - tokens.real / tokens.padded,
        tokens_left=left,
        fixed_length=fixed,
    )


@rule("generation")
def generation(run: Analysis) -> Iterator[Finding]:
    every = list(enumerate(run.record.model_calls))
    decoding = [
        (seconds_of(run, [at]) * (it.decoding.share or 1), it, it.decoding)
        for at, it in every
        if it.decoding
    ]
    if not decoding:
        return
    spent, (_, calls, steps) = sum(it[0] for it in decoding), max(decoding, key=lambda it: it[0])
    model, line = shortened(calls.model, 60), run.blame.frame(calls.stack)
    size, option = run.size_of(calls)
    if steps.tokens > 2 and run.matters(stake := spent * (1 - 1 / steps.tokens)):
        off = [it for it in run.options.all_called("cache") if it.value == "False"]
        # What a model's own configuration says may have been copied when it was built.
        cache = min(off, key=lambda it: "generat" not in it.owner.lower(), default=None)
        yield found(
            stake,
            f"{model} decodes without a cache, and reads {steps.tokens:.0f} tokens at each step.",
            f"Turn the cache on, with {cache.name}=True where you generate."
            if cache
            else "Keep its keys and values from step to step, and give it only the newest token.",
            f"It is now {named(cache)}." if cache else "",
            at=line,
            fix=f"{cache.name}=True" if cache else NoFix.EDIT,
            option=cache,
            tier=Tier.UNTRIED if steps.is_installed and not cache else Tier.SURE,
            cause="cache",
        )
    # If the host never has to wait for a GPU, more sequences cost it next to nothing.
    has_room = calls.device not in ("cpu", "") and not run.matters(run.ledger.time_in(Wait.device))
    if 0 < size <= (32 if has_room else 2) and steps.several and run.matters(spent):
        fix, such_as, more = resized(run, option, 64 if has_room else 16)
        yield found(
            spent,
            f"{model} decodes token by token in batches of {size}, for {seconds(spent)}.",
            f"Decode several sequences at once, {such_as}.",
            f"{more} Prompts of different lengths need padding on the left, and a mask.".lstrip(),
            at=line,
            fix=fix or NoFix.OPTION,
            option=option,
            tier=Tier.OPEN if steps.tokens > 2 else Tier.SURE,  # a step is not so small then
            changes_score=_drops_samples(run),
            cause="batch size",
        )
    heads = {it.head for _, it in every if it.head and it.model == calls.model}
    if heads and run.matters(stake := time_in_layer(run, heads)):
        yield found(
            stake,
            f"{model} scores its whole vocabulary at every position, for {seconds(stake)}.",
            f"Give {shortened(min(heads), 60)} only the last position, as decoding uses no other.",
            fix=NoFix.EDIT,
            at=line,
            cause="head",
        )
