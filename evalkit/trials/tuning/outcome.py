"""Puts the end of a search into words and rows."""

import math
from collections.abc import Iterator

from evalkit.base.text import counted, duration, percent
from evalkit.changes.eval_mode import device_of
from evalkit.changes.speed_ups import channels_first_weights
from evalkit.data.rebuilding import why_not
from evalkit.evaluation.batch_functions import Steps
from evalkit.trials.tuning.code import code_for
from evalkit.trials.tuning.contest import Contest
from evalkit.trials.tuning.trials import SETTINGS, Trial, settings_of
from evalkit.trials.views.tuning import ROUNDING, Code, Row, Tuning


def outcome_of(
    contest: Contest, steps: Steps, ending: str, left: str, padding: tuple[int, float] | None
) -> Tuning:
    runner, changes = contest.runner, contest.best.changes
    options = {name: value for name, value in changes.items() if name not in SETTINGS}
    if len(options) < len(changes):
        options["settings"] = settings_of(changes)
    options |= {name: step for name, step in vars(steps).items() if step is not None}
    device = getattr(device_of(runner.model), "type", "cpu")
    size = None if why_not("sort_by", runner.samples.loader) else runner.samples.batch_size
    volumes = any(weight.ndim == 5 for weight in channels_first_weights(runner.model))
    return Tuning(
        options,
        runner.whole(contest.best),
        Code(code_for(changes, device, size, volumes)),
        tuple(_row(contest, trial) for trial in contest.trials),
        " ".join(filter(None, [_verdict(contest), ending, *_caveats(contest, padding)])),
        tuple(_footnotes(contest, left)),
    )


def _speedup(contest: Contest, trial: Trial) -> float:
    return contest.runner.whole(contest.baseline) / contest.runner.whole(trial)


def _row(contest: Contest, trial: Trial) -> Row:
    seconds, kept = contest.runner.whole(trial), trial is contest.best
    speedup = _speedup(contest, trial)
    return Row(trial.name, seconds, speedup, trial.score_change, trial.memory, kept, trial.note)


def _verdict(contest: Contest) -> str:
    best, whole = contest.best, contest.runner.whole
    if not contest.baseline.runs:
        return "Nothing was measured."
    if best is contest.baseline:
        lead = min((it for it in contest.trials if it.may_keep), key=whole)
        if not lead.note and _speedup(contest, lead) > 1.2:
            return (
                f"With {lead.name}, validation looks {_speedup(contest, lead):.1f} times as fast, "
                "but there was no time to check that. Raise seconds=."
            )
        if any(it.first for it in contest.trials[1:]):
            return "Nothing with the same scores was clearly faster, so keep your settings."
        return "No other settings were measured, so keep yours."
    scores = "with the same scores"
    if best.score_change > ROUNDING:
        scores = f"and the scores move by up to {percent(best.score_change)}"
    elif "precision" in best.changes:
        scores += " on these samples"
    elif contest.checks.is_blind and best.changes.keys() & {"batch_size", "sort_by"}:
        scores += " on these samples, though their outputs could not be compared"
    what = "A whole pass" if contest.runner.samples.total else "These batches"
    return (
        f"With {best.name}, validation is {_speedup(contest, best):.1f} times as fast, {scores}. "
        f"{what} should take {duration(whole(best))}, against {duration(whole(contest.baseline))}."
    )


def _caveats(contest: Contest, padding: tuple[int, float] | None) -> Iterator[str]:
    yield from contest.faults
    if contest.best.changes.get("compile"):
        yield next((it.note for it in contest.trials if it.note.startswith("Compiling")), "")
    if padding is not None:
        yield (
            f"Every sample is padded to {padding[0]:,}, and {padding[1]:.0%} of that is padding. "
            "Pad each batch in the collate function instead, with pad_sequence, or with "
            "DataCollatorWithPadding in place of padding='max_length'. Then tune again."
        )
    trial = contest.withheld
    if trial and _speedup(contest, trial) > _speedup(contest, contest.best):
        name, change = trial.changes["precision"], trial.score_change
        yield f"With {name} too, it would be {_speedup(contest, trial):.1f} times as fast."
        if math.isfinite(change):
            allowing = 10 ** math.ceil(math.log10(max(change, 1e-3)))
            yield f"That moves the scores by {percent(change)}, so it needs tolerance={allowing}."


def _footnotes(contest: Contest, left: str) -> Iterator[str]:
    samples = contest.runner.samples
    unit = ("sample", "samples") if samples.can_rebatch else ("batch", "batches")
    if samples.is_all:
        yield f"Every trial scored all {counted(samples.total, *unit)}."
    else:
        which = "first" if samples.is_stream else "same random"
        scaled = f", and the times are projected to all {samples.total:,}" * bool(samples.total)
        yield f"Every trial scored the {which} {counted(samples.count, *unit)}{scaled}."
    ran = [it for it in contest.trials if it.measured]
    if any(contest.runner.timed(it).plan is not samples.plan for it in ran):
        yield "Larger batches were timed on more samples."
    once = ", except where a trial ran only once" * any(not it.runs for it in ran)
    yield f"Warm-up is left out{once}. Memory is the process's peak, or the GPU's."
    if not samples.can_rebatch:
        yield f"Other batches were not tried. {why_not('sort_by', samples.loader)}"
    if left and contest.baseline.runs:
        yield f"The search ended while it was at {left}. Raise seconds= to try more."
