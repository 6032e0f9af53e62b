"""Keeps a pool's copies up to date with the user's metrics, and holds what they remember."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from evalkit.batches.fingerprints import checksum
from evalkit.batches.packing import is_array, pack
from evalkit.pool.history import History
from evalkit.pool.messages import Renewal
from evalkit.pool.metric_set import Metrics, MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.strategies.strategy import Strategy
from evalkit.timing.phases import timed


class Follower:
    """It outlasts any worker, so a failure loses no history.

    A reset is put off until the next batch. Many loops reset after an epoch and then train, and
    the copies must be taken after that.
    """

    def __init__(self, given: Metrics, history: dict[str, History], *, merges: bool) -> None:
        """`history` is kept up to date. With `merges`, a metric may have several copies."""
        self.metrics, self._merges = MetricSet.of(given), merges
        self._given: Any = {} if self.metrics.built else given
        self._members = self._members_now()
        self._signatures: dict[str, object] = {}
        self._history = history
        self._interim: dict[str, History] = {}
        self._merged: set[str] = set()  # whose history the scorers have yet to hear of
        self._unsettled: set[str] = set()  # changed within an epoch, when a scorer may decline
        self._resets, self._is_unused = 0, True
        self.is_due = True
        self.moves = False  # whether a metric changes from batch to batch
        self._changed()
        if merges:
            self.metrics = self.metrics.checked_for_merging(history=self._history)

    def reset(self) -> None:
        self._resets, self.is_due = self._resets + 1, True

    def before_batch(self, batches: int) -> None:
        """One that has changed by an epoch's second batch is then taken anew for each.

        A model's own loss does, if it reads what `forward` has left on the model.
        """
        if batches == 1:
            self.moves = self._signatures_now() != self._signatures
        self.is_due |= self.moves

    def note(self, part: PartialResult) -> None:
        """Keep what a `compute` has left."""
        # An empty history is news too, once the scorers have had another.
        merged = {k: it for k, it in part.merged_history.items() if it or k in self._history}
        self._history |= part.history | merged
        self._merged |= merged.keys()
        self._interim = part.interim
        self.is_due = True

    def renew(self, strategy_for: Callable[[MetricSet], Strategy]) -> None:
        """Have a strategy take the metrics as they are now, and do the resets that are due."""
        resets = max(self._resets, int(self._is_unused))  # a template may have been used before
        try:
            with timed.scorer_init:
                if resets:
                    self._follow_the_dict()
                merged = {it: self._history[it] for it in self._merged} if resets else self._interim
                self._unsettled |= (changed := self._changed())
                stale = frozenset(self._unsettled.union(merged) if resets else changed)
                if resets and self._merges:
                    self.metrics = self.metrics.checked_for_merging(stale, self._history)
            strategy = strategy_for(self.metrics)
            with timed.scorer_init:
                strategy.renew(Renewal(resets, stale, merged, dict(self._history)))
        except BaseException:
            self._signatures = {}  # so that the next try takes them all
            raise
        if resets:
            self._merged, self._unsettled = set(), set()
        self._resets, self._is_unused, self.is_due, self._interim = 0, False, False, {}

    def _members_now(self) -> dict[str, Any]:
        return dict(self._given.items())

    def _follow_the_dict(self) -> None:
        """A metric that the user has put in another's place starts without its history."""
        old, new = self._members, self._members_now()
        if replaced := {name for name in old | new if old.get(name) is not new.get(name)}:
            metrics = MetricSet.of(self._given)
            self.metrics = replace(metrics, single=self.metrics.single - replaced)
            for name in replaced:
                self._history.pop(name, None)
            self._merged -= replaced
            self._members, self._signatures = new, {}

    def _signatures_now(self) -> dict[str, object]:
        if self.metrics.built and not self._merges:  # they are used themselves
            return {}
        return {name: _signature(it) for name, it in self.metrics.templates.items()}

    def _changed(self) -> frozenset[str]:
        """The metrics that are not as they were at the last call."""
        before, self._signatures = self._signatures, self._signatures_now()
        return frozenset(name for name, it in self._signatures.items() if before.get(name) != it)


def _signature(metric: Any) -> object:
    """Equal for as long as a new copy would be like the last one."""
    try:
        packed = pack(metric)
        # Copies share the other leaves. Each is held here, so that its id is not used again.
        leaves = [checksum(it) if is_array(it) else (id(it), it) for it in packed.leaves]
    except Exception:  # copying it will say why
        return object()
    return packed.skeleton, leaves
