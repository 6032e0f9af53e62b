"""The names under which scores are logged, and what is known of a score by its name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from evalkit.base.scores import numbers
from evalkit.metrics.adapters import library_of
from evalkit.metrics.direction import direction_of


class ScoreNames:
    """A number is `name`, or `name/key` in a dict.

    torchmetrics names the items of a dict itself, for `log_dict(metric.compute())`. Those names are
    given too, unless two scores would share one.
    """

    def __init__(self, metrics: Any) -> None:
        self._metrics, self._affixes = dict(metrics.items()), ("", "")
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

    def may_give(self, name: str) -> bool:
        """Before there are scores, the keys inside them are not known."""
        return bool(self._stems or self._owners(name))

    def direction(self, name: str) -> int:
        """1 if more of that score is better, -1 if less is, and 0 if that is not known."""
        sources = self._owners(name)
        if not sources:  # an item of a dict, without its metric's name
            key = name.removeprefix(self._affixes[0]).removesuffix(self._affixes[1])
            for own, metric in self._metrics.items():
                if own in self._stems or not direction_of(metric):
                    sources.append((metric, (key.removeprefix(f"{self._stems.get(own)}_"),)))
        found = {direction_of(*source) for source in sources}
        return found.pop() if len(found) == 1 else 0

    def _owners(self, name: str) -> list[tuple[Any, tuple[str, ...]]]:
        """The metric after which it is named, and the keys inside that metric's score."""
        return [
            (metric, tuple(name.removeprefix(own).split("/")[1:]))
            for own, metric in self._metrics.items()
            if f"{name}/".startswith(f"{own}/")
        ]
