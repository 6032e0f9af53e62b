"""The metrics of a pool: which are mergeable, and how to get copies of them."""

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from evalkit.base.errors import InputError
from evalkit.base.libraries import PRELOADABLE, within
from evalkit.batches.cloning import clone
from evalkit.batches.fingerprints import fingerprint
from evalkit.batches.packing import Uncopyable
from evalkit.metrics.adapters import adapt
from evalkit.metrics.composed import with_members
from evalkit.metrics.contract import can_merge, is_exact, kind_of, with_parts
from evalkit.pool.history import History, with_history

Metrics: TypeAlias = Mapping[str, Any] | Callable[[], Mapping[str, Any]]


def is_builder(metrics: object) -> bool:
    return callable(metrics) and not hasattr(metrics, "reset") and not isinstance(metrics, Mapping)


@dataclass(frozen=True)
class MetricSet:
    templates: dict[str, Any]
    built: bool  # made for this pool by the user's function, so no one else holds them
    single: frozenset[str] = frozenset()  # these have a `merge`, but must not have several copies

    @classmethod
    def of(cls, metrics: Any) -> "MetricSet":
        built = is_builder(metrics)
        if built:
            metrics = metrics()
        if not (hasattr(type(metrics), "items") and len(metrics)):  # a MetricCollection will do
            raise InputError(
                "metrics must be a dict with at least one metric by name, as in "
                f"{{'dice': Dice(3)}}, or a function that builds one. Got {type(metrics).__name__}."
            )
        if unnamed := [name for name, _ in metrics.items() if not isinstance(name, str)]:
            raise InputError(f"A metric's name must be a string, not {unnamed[0]!r}.")
        return cls({name: adapt(metric, name) for name, metric in metrics.items()}, built)

    def checked_for_merging(
        self, names: Iterable[str] | None = None, history: Mapping[str, History] | None = None
    ) -> "MetricSet":
        """Keep one copy of a metric that holds data after `reset`, or merging would repeat it."""
        unsure = set(self.mergeable).intersection(self.templates if names is None else names)
        full = {it for it in unsure if self._is_not_empty(it, (history or {}).get(it))}
        return replace(self, single=self.single | full) if full else self

    def _is_not_empty(self, name: str, history: History | None) -> bool:
        metric = self.templates[name]
        if history:
            metric = with_history(clone(metric, strict=False), clone(history, strict=False))
        for part in with_parts(metric):
            if not type(part).__module__.startswith("evalkit.metrics."):
                with contextlib.suppress(Exception):  # the real merge will report it better
                    first, second = clone(part), clone(part)
                    first.reset()
                    second.reset()
                    before = fingerprint(first)
                    first.merge(second)
                    if fingerprint(first) != before:
                        return True
        return False

    @property
    def mergeable(self) -> tuple[str, ...]:
        metrics = self.templates.items()
        return tuple(name for name, it in metrics if can_merge(it) and name not in self.single)

    @property
    def in_order(self) -> tuple[str, ...]:
        return tuple(name for name in self.templates if name not in self.mergeable)

    @property
    def kinds(self) -> dict[str, str]:
        """What does the work, for each name that is timed."""
        return {
            path: kind_of(part)
            for name, metric in self.templates.items()
            for path, part in with_members(metric, name)
        }

    @property
    def exact(self) -> frozenset[str]:
        return frozenset(name for name, metric in self.templates.items() if is_exact(metric))

    def only(self, names: Iterable[str]) -> "MetricSet":
        return replace(self, templates={name: self.templates[name] for name in names})

    @property
    def libraries(self) -> set[str]:
        """Those that a worker process is known to need."""
        return {kind for kind in self.kinds.values() if within(kind, PRELOADABLE)}

    def as_templates(self) -> "MetricSet":
        """Only copies of them will be used, even if they were built for this pool."""
        return replace(self, built=False)

    def can_be_copied(self) -> bool:
        with contextlib.suppress(InputError):
            return bool(self.as_templates().copies())
        return False

    def copies(self, names: Container[str] | None = None) -> dict[str, Any]:
        return {it: self._copy(it) for it in self.templates if names is None or it in names}

    def _copy(self, name: str) -> Any:
        try:
            return clone(self.templates[name])
        except Uncopyable as error:
            if self.built and name in self.in_order:  # it has one owner, who can have the original
                return self.templates[name]
            raise InputError(
                f"The metric {name!r} cannot be copied, because it holds {error}. "
                "Pass a function that builds the metrics, and use strategy='serial'."
            ) from None

    def originals_in(self, metrics: Mapping[str, Any]) -> frozenset[str]:
        return frozenset(name for name, it in metrics.items() if it is self.templates[name])
