"""`best_of`, and the checks of its arguments."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.base.checks import one_of
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.base.progress import Progress
from evalkit.distributed.launcher import Devices
from evalkit.distributed.mailbox import Mailbox
from evalkit.evaluation.choosing.candidates import Candidates
from evalkit.evaluation.choosing.contest import Contest
from evalkit.evaluation.choosing.outcome import Outcome
from evalkit.evaluation.choosing.ranking import Ranking
from evalkit.evaluation.choosing.scoring import Monitor
from evalkit.evaluation.evaluate import RUN_OPTIONS, check_job, evaluation_of
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.metrics.names import ScoreNames
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import Metrics, MetricSet, is_builder

_WANTED = ("intervals", "ids", "groups")


def best_of(
    candidates: Any,
    loader: Iterable[Any],
    metrics: Metrics,
    *,
    monitor: str | None = None,
    within: float = 0.0,
    mode: str | None = None,
    model: Any = None,
    seed: int = 0,
    progress: bool | None = None,
    devices: Devices | None = None,
    distributed: bool = False,
    **options: Any,
) -> Ranking:
    """Find the best candidate from a growing random part of the data, and score it on all of it.

    With a chance of 95% or more, no other beats the winner on the whole data by over `within`.
    After Ctrl-C it warns, and gives the ranking so far.

    A metric that is neither built in nor a `Mean` with a value for each sample computes 21 times in
    each round, which is slow for one such as COCO's mAP. With a stream, metrics that cannot be
    copied or little data, every candidate is scored in full.

    Args:
        candidates: A dict by name, of models, or of state dicts or paths to load into `model`. A
            list of paths will do too. From a file it takes the dict that fits the model, less a
            prefix such as "module.". For another, pass `torch.load(path, mmap=True)["ema"]`.
        monitor: The score to choose by, as `result.scores` names it. By default the first metric.
        within: A difference in that score that is too small to care about. At 0, candidates that
            are nearly equal have to be scored to the end.
        mode: "min" or "max", for a metric that does not declare it.
        model: It gets its own weights back afterwards. For PEFT's files, it must have that adapter.
        seed: For the order of the samples.
        progress, devices, distributed, options: As for `evaluate`, but for `subset`, `time_limit`
            and `presharded`. With `groups`, each group is drawn whole, after one pass to find them.
    """
    for name in options:
        one_of("Each further option", name, (*RUN_OPTIONS, *_WANTED))
    if isinstance(within, bool) or not isinstance(within, int | float) or not within >= 0:
        raise InputError(f"within must be a difference of scores, such as 0.002, not {within!r}.")
    if isinstance(loader, Iterator):
        raise InputError("The loader is a one-shot iterator. Pass the DataLoader, or a list.")
    if isinstance(metrics, AsyncEvaluator):
        raise InputError("best_of() keeps its own pool. Pass the metrics, with strategy=.")
    if devices is not None and distributed:
        raise InputError("Pass devices= for new ranks, or distributed=True for these, not both.")
    wanted = Wanted(seed=seed, **{name: options.pop(name) for name in _WANTED if name in options})
    on_ranks = distributed or devices is not None
    plain = evaluation_of(_no_model, loader, metrics, on_ranks=on_ranks, **options)
    watched, field = _monitor(metrics, monitor, mode), Candidates(candidates, model)
    for source in filter(lambda it: not field.is_weights(it), field.sources.values()):
        check_job(source, loader, plain.steps.predict)
    plain = dataclasses.replace(plain, distributed=on_ranks)
    outcome = Outcome(list(field.sources), watched.name, watched.sign, float(within), wanted)
    contest = Contest(field, plain, loader, watched, outcome)
    if distributed and Mailbox.root().rank:
        progress = False
    try:
        with Progress("best_of", None, "batch", progress) as bar:
            show = bar.reach if bar.visible else None
            contest.run(show) if devices is None else contest.run_on_ranks(devices, show)
    except KeyboardInterrupt:
        if not outcome.has_begun:
            raise KeyboardInterrupt from None  # without a round's own result, which has no scores
        warnings.warn("Ctrl-C stopped best_of(), so this is the ranking so far.", EvalkitWarning, 2)
        return outcome.ranking(complete=False)
    finally:
        field.restore()
    ranking = outcome.ranking(complete=True)
    for remark in outcome.remarks:
        warnings.warn(remark, EvalkitWarning, stacklevel=2)
    return ranking


def _no_model() -> None:
    """Each candidate takes its place."""


def _monitor(metrics: Any, name: str | None, mode: str | None) -> Monitor:
    metrics = metrics() if is_builder(metrics) else metrics
    first = next(iter(MetricSet.of(metrics).templates))
    names, name = ScoreNames(metrics), first if name is None else name
    names.check(name)
    mode = one_of("mode", mode or names.mode(name), ("min", "max"))
    return Monitor(name, 1 if mode == "max" else -1, names)
