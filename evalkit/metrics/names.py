"""The names under which scores are logged, and what is known of a score by its name."""

import functools
from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.base.scores import Keys, name_of, not_a_score, singles
from evalkit.batches.cloning import clone
from evalkit.metrics.adapters import library_of
from evalkit.metrics.composed import Apply, PerBatch
from evalkit.metrics.direction import direction_of


class ScoreNames:
    """A number is `name`, or `name/key` in a dict. That is what `result.scores` has.

    Loggers and monitors also know "dice" as "dice/dice". And torchmetrics names the items of a dict
    itself, for `log_dict(metric.compute())`. Those names hold too, unless two scores share one.
    """

    def __init__(self, metrics: Any, bare_keys: bool = False) -> None:
        """With `bare_keys`, a dict's items go by their own keys too, as they do in ignite."""
        self._bare_keys = bare_keys
        self._metrics, self._affixes = dict(metrics.items()), ("", "")
        self._stems = {
            name: name for name, metric in metrics.items() if library_of(metric) == "torchmetrics"
        }
        self._in_collection = library_of(metrics) == "torchmetrics"
        if self._in_collection:
            self._affixes = (metrics.prefix or "", metrics.postfix or "")
            self._stems = dict(zip(metrics.keys(), metrics.keys(keep_base=True), strict=True))

    def paths(self, scores: Mapping[str, Any]) -> dict[str, Keys]:
        """The keys that lead to each single number, by each of its names."""
        paths = [path for path, _ in singles(scores)]
        ours = {name: path for path in paths for name in (name_of(path), "/".join(path))}
        items = [("/".join(it[1:]), it) for it in paths if it[0] in self._stems and it[1:]]
        times = Counter(key for key, _ in items)
        if self._in_collection and max(times.values(), default=0) > 1:
            theirs = {f"{self._stems[path[0]]}_{key}": path for key, path in items}
        else:
            theirs = {key: path for key, path in items if times[key] == 1}
        prefix, postfix = self._affixes
        return {prefix + key + postfix: path for key, path in theirs.items()} | ours

    def numbers(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(singles(scores))
        return {name: values[path] for name, path in self.paths(scores).items()}

    def path_of(self, name: str, scores: Mapping[str, Any]) -> Keys:
        if name not in (paths := self.paths(scores)):
            raise InputError(not_a_score(f"monitor={name!r}", paths))
        return paths[name]

    def check(self, name: str, option: str = "monitor") -> bool:
        """Refuse a name that no metric can give. False if only the scores themselves can tell."""
        known = self.paths(self._outlines)
        if name in known or (
            self._bare_keys and name in ("/".join(it[1:]) for it in known.values())
        ):
            return True
        if not self.is_unsure(name):
            more = " For a metric that gives a dict, add the key: 'name/key'."
            raise InputError(
                not_a_score(f"{option}={name!r}", known) + (more if self._open else "")
            )
        return False

    def is_unsure(self, name: str) -> bool:
        """Whether it may be an item of a dict whose keys only the scores will show."""
        return any(
            self._bare_keys or it in self._stems or name.startswith(f"{it}/") for it in self._open
        )

    @functools.cached_property
    def _outlines(self) -> dict[str, Any]:
        return {own: _outline(metric) for own, metric in self._metrics.items()}

    @property
    def _open(self) -> list[str]:
        return [
            "/".join(path)
            for path, it in singles(self._outlines)
            if type(it) is int and it == _ANY_KEYS
        ]

    def is_own(self, name: str) -> bool:
        """Whether it begins with the name of one of the metrics."""
        return bool(self._owners(name))

    def sources(self, name: str) -> list[str]:
        """The names of the metrics that it may come from."""
        return [own for own in self._metrics if f"{name}/".startswith(f"{own}/")] or [*self._stems]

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
        # Without keys, it may be the short name of "dice/dice".
        found = {direction_of(it, at) or direction_of(it, at or (name,)) for it, at in sources}
        return found.pop() if len(found) == 1 else 0

    def mode(self, monitor: str) -> str:
        """As its metric declares it."""
        if not (direction := self.direction(monitor)):
            raise InputError(
                f"No metric says whether more of {monitor!r} is better, so the best weights cannot "
                "be chosen. Pass mode='max' if more is better, or mode='min' if less is."
            )
        return "max" if direction > 0 else "min"

    def _owners(self, name: str) -> list[tuple[Any, Keys]]:
        """The metric after which it is named, and the keys inside that metric's score."""
        return [
            (metric, tuple(name.removeprefix(own).split("/")[1:]))
            for own, metric in self._metrics.items()
            if f"{name}/".startswith(f"{own}/")
        ]


_ANY_KEYS = -1  # stands for a score that may be one number or a dict


def _outline(metric: Any) -> Any:
    """Its score's keys, without any data. Only a built-in metric may compute for that."""
    if type(metric) is Apply:
        return metric._shaped({name: _outline(it) for name, it in metric._members.items()})
    hints = getattr(getattr(type(metric), "compute", None), "__annotations__", {})
    if hints.get("return") in (float, torch.Tensor):
        return 0.0
    module = type(metric).__module__.rpartition(".")[0]
    if module != "evalkit.metrics" or type(metric) is PerBatch:
        return _ANY_KEYS
    (empty := clone(metric)).reset()
    return empty.compute()


def directions(metrics: Mapping[str, Any], scores: Mapping[str, Any]) -> dict[str, int]:
    """By name, for each score that is no count, and whose metric declares one."""
    paths = (path for path, value in singles(scores) if not isinstance(value, Integral))
    return {name_of(it): sign for it in paths if (sign := direction_of(metrics[it[0]], it[1:]))}
