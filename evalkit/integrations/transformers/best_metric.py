"""`metric_for_best_model`: that it is a score, which way it goes, and which samples it is of."""

import contextlib
from typing import Any

from transformers import TrainerCallback

from evalkit.base.errors import InputError
from evalkit.base.libraries import within
from evalkit.base.patches import set_to
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.integrations.parts import refuse_other_samples
from evalkit.integrations.transformers.steps import Scores

_TRAINERS_OWN = ("loss", "runtime", "samples_per_second", "steps_per_second")


def in_the_metrics_direction(args: Any, scores: Scores) -> contextlib.AbstractContextManager[None]:
    """Trainer takes more of a score to be better unless its name ends in "loss"."""
    name = (args.metric_for_best_model or "").removeprefix("eval_")
    sets = (name.split("_", at)[-1] for at in range(name.count("_") + 1))  # of several sets
    direction = next(filter(None, map(scores.direction, sets)), 0)
    if not direction or args.greater_is_better == name.endswith("loss"):  # as the user has set it
        return contextlib.nullcontext()
    return set_to(args, "greater_is_better", direction > 0)


def check_name(trainer: Any, scores: Scores) -> None:
    """A subclass or a callback of the user's may add scores, under names of its own."""
    name = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
    prefix = max((f"{it}_" for it in sets if name.startswith(f"{it}_")), key=len, default="")
    if (name := name.removeprefix(prefix)) in _TRAINERS_OWN or scores.gathers or scores.loss_only:
        return
    if sets and not prefix and scores.names.is_own(name):
        raise InputError(
            f"With several evaluation sets, metric_for_best_model must begin with one's name, as "
            f"in '{next(iter(sets))}_{name}'."
        )
    authors = (type(it).__module__ for it in (trainer, *trainer.callback_handler.callbacks))
    is_stock = all(within(it, ("transformers",)) for it in authors)
    if (is_stock or scores.names.is_own(name)) and not scores.names.is_own(f"eval_{name}"):
        scores.names.check(name, "metric_for_best_model")


def marks_of(wanted: Wanted) -> dict[str, float]:
    """They are logged with a part's scores, and so are saved with each checkpoint."""
    return {"subset": wanted.subset, "subset_seed": wanted.seed} if wanted.samples else {}


class SameSamples(TrainerCallback):
    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        watched = f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"
        best = (it for it in state.log_history if it.get(watched, "none") == state.best_metric)
        if (entry := next(best, None)) is not None:
            marks = {
                key.rpartition("_subset")[2]: it for key, it in entry.items() if "_subset" in key
            }
            before = Wanted(marks.get(""), seed=marks.get("_seed", 0)).samples
            how = "take best_metric out of the checkpoint's trainer_state.json"
            refuse_other_samples(before, self._wanted, how)
