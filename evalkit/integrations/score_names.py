"""The names under which scores are logged."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from evalkit.base.scores import numbers
from evalkit.metrics.adapters import library_of


class ScoreNames:
    """A number is `name`, or `name/key` in a dict.

    torchmetrics names the items of a dict itself, for `log_dict(metric.compute())`. Those names are
    given too, unless two scores would share one.
    """

    def __init__(self, metrics: Any) -> None:
        self._affixes = ("", "")
        self._stems = {
            name: name for name, metric in metrics.items() if library_of(metric) == "torchmetrics"
        }
        self._in_collection = library_of(metrics) == "torchmetrics"
        if self._in_collection:
            self._affixes = (metrics.prefix or "", metrics.postfix or "")
            self._stems = dict(zip(metrics.keys(), metrics.keys(keep_base=True), strict=True))

    def numbers(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        ours = dict(numbers(scores, "/"))
        items = [
            (stem, key, value)
            for name, stem in self._stems.items()
            if isinstance(scores.get(name), Mapping)
            for key, value in numbers(scores[name], "/")
        ]
        times = Counter(key for _, key, _ in items)
        if self._in_collection and max(times.values(), default=0) > 1:
            theirs = {f"{stem}_{key}": value for stem, key, value in items}
        else:
            theirs = {key: value for _, key, value in items if times[key] == 1}
        prefix, postfix = self._affixes
        return {prefix + key + postfix: value for key, value in theirs.items()} | ours
