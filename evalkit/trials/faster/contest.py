"""The changes to one model's calls: which are on trial, which have won, and when a check is due."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

from evalkit.base.text import percent
from evalkit.changes.change import Change, DoesNotFit, Seen, catalog
from evalkit.trials.agreement import FLOAT32, rounding_of
from evalkit.trials.effects import HasEffects
from evalkit.trials.faster import outputs
from evalkit.trials.faster.calls import LastingEffects, Live
from evalkit.trials.faster.ledger import Entry, Ledger
from evalkit.trials.faster.snapshot import Snapshot
from evalkit.trials.race import Gain

_MOST_ROUNDS = 4
_NEW_KERNELS = 0.5  # seconds that a GPU takes to load and choose those that a change needs
_TOO_SHORT = "The run was too short to repay a trial."


class Schedule:
    """A check is due for each new kind of call, and then ever more rarely."""

    def __init__(self) -> None:
        self.handed_over = Counter[Hashable]()  # by the kinds that have been checked
        self._since, self._pause = 0, 8

    def is_due(self, kind: Hashable) -> bool:
        return kind not in self.handed_over or self._since >= self._pause

    def note_a_check(self, kind: Hashable) -> None:
        if kind in self.handed_over:
            self._pause = min(2 * self._pause, 64)
        self.handed_over[kind], self._since = self.handed_over[kind], 0

    def note_a_use(self, kind: Hashable) -> None:
        self.handed_over[kind] += 1
        self._since += 1


class Contest:
    def __init__(
        self, ledger: Ledger, entry: Callable[[Any], Entry], offered: Collection[str]
    ) -> None:
        self._ledger, self._entry = ledger, entry
        kinds = (it for it in catalog().values() if it.name in offered)
        self._open = sorted(kinds, key=lambda it: it.separates_rows)
        self.passed_on: set[str] = set()  # they do not fit this model, but may fit a part of it
        self.winners: dict[Change, float] = {}  # with the gain of all, up to each
        self.asked: set[Change] = set()  # the winners that the settings named
        self.schedule = Schedule()
        self._layouts: dict[Hashable, outputs.Layout] = {}
        self._candidate: Change | None = None
        self._rounds: list[tuple[float, float]] = []
        self._is_probed, self._timings = False, 0

    @property
    def gain(self) -> float:
        return max(self.winners.values(), default=1.0)

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    @property
    def repays_its_checks(self) -> bool:
        """It does not if the gain is small, and new kinds of call or new weights are many."""
        entry = self._entry(type(next(iter(self.winners))))
        return entry.checks < _MOST_ROUNDS + entry.calls * (self.gain - 1)

    def start_again(self) -> None:
        """The model has changed, so its checks no longer hold."""
        self.schedule, self._is_probed = Schedule(), False

    def candidate(self, live: Live, output: Any, searches: bool) -> Change | None:
        """The next to try on this call, if the budget allows it."""
        seconds, left = live.seconds, live.seconds * live.calls_left
        seen = Seen(live.model, live.device, live.inputs, output, seconds, left)
        if asked := [it for it in live.asked if type(it) in self._open]:
            return asked[0]
        changes = [it for kind in self._open[:] if searches for it in self._of(kind, seen)]
        if promising := [it for it in changes if it.is_promising(seen)]:
            return promising[0]
        cost = seconds / self.gain + (0.0 if live.device.type == "cpu" else _NEW_KERNELS)
        if changes and self._ledger.can_spend(cost, left, live.calls_to_come):
            return self._candidate if type(self._candidate) is type(changes[0]) else changes[0]
        for change in changes:
            self._entry(type(change)).refuse(_TOO_SHORT)
        return None

    def _of(self, kind: type[Change], seen: Seen) -> list[Change]:
        try:
            return list(kind.for_a_call(seen))
        except DoesNotFit as reason:
            self._close(kind, str(reason))
            self.passed_on.add(kind.name)
            return []

    def try_out(self, change: Change, live: Live, snapshot: Snapshot, plain: Any) -> None:
        """One round of its race, on top of the winners."""
        if change != self._candidate:
            self._candidate, self._rounds = change, []
        changes, entry = [*self.winners, change], self._entry(type(change))
        entry.change = str(change)
        entry.refuse(_TOO_SHORT)
        took, why, _ = self._compared(changes, live, snapshot, plain, [entry])
        if not (why or self._rounds) and (change.starts_slowly or live.device.type != "cpu"):
            took, why, _ = self._compared(changes, live, snapshot, plain, [entry])
        self._rounds.append((live.seconds / self.gain, took))
        gain = Gain.of(*zip(*self._rounds, strict=True))
        if not why and (gain.is_clear or change in live.asked):
            if not (why := self._probed(changes, live, snapshot)):
                self._open.remove(type(change))
                self.asked |= {change} & {*live.asked}
                self.winners[change] = self.gain * max(gain.ratio, 1.0)
                self.schedule = Schedule()
                self.schedule.note_a_check(live.kind)
                entry.keep(change, live.device.type)
        elif not why and (gain.is_hopeless(len(self._rounds)) or len(self._rounds) == _MOST_ROUNDS):
            why = f"It was {gain.ratio:.2f} times as fast, which is no clear gain."
        if why:
            self._close(type(change), why)

    def check(self, live: Live, snapshot: Snapshot, plain: Any) -> None:
        changes = list(self.winners)
        entries = [self._entry(type(it)) for it in changes]
        took, why, size = self._compared(changes, live, snapshot, plain, entries)
        if size > rounding_of(live.model, live.device) and self.schedule.handed_over[live.kind]:
            self._ledger.stop_for(entries[-1], f"{why} Earlier calls like it agreed.")
        if why := why or self._probed(changes, live, snapshot):
            self.drop_all(f"A later check failed. {why}")
        else:
            self.schedule.note_a_check(live.kind)
            self._timings += 1  # for a running mean of the gain, without its cold trial
            scale = (live.seconds / took / self.gain) ** (1 / min(self._timings, 4))
            self.winners = {it: max(gain * scale, 1.0) for it, gain in self.winners.items()}

    def use(self, live: Live, snapshot: Snapshot) -> tuple[Any] | None:
        """The changed call's output. None if that failed, and left no trace."""
        try:
            with live.without_a_trace(snapshot):
                output, live.seconds = live.timed(list(self.winners))
                output = outputs.laid_out(output, self._layouts[live.kind])
        except (Exception, HasEffects) as error:
            self._stop_if_lasting(error)
            return None
        self.schedule.note_a_use(live.kind)
        live.is_changed = True
        before, plain = 1.0, live.seconds * self.gain
        for change, gain in self.winners.items():
            entry = self._entry(type(change))
            entry.calls, entry.seconds = (
                entry.calls + 1,
                entry.seconds + plain / before - plain / gain,
            )
            before = gain
        return (output,)

    def drop_all(self, why: str) -> None:
        for change in self.winners:
            self._entry(type(change)).refuse(why)
        self.winners, self.asked, self._candidate = {}, set(), None

    def _stop_if_lasting(self, error: BaseException) -> None:
        if isinstance(error, LastingEffects):
            self._ledger.stop(
                "On some inputs the model changes its own state, and did so in a run that the "
                "program had not asked for. Run it without faster()."
            )

    def _close(self, kind: type[Change], why: str) -> None:
        self._open.remove(kind)
        self._entry(kind).refuse(why)

    def _compared(
        self, changes: list[Change], live: Live, snapshot: Snapshot, plain: Any, of: list[Entry]
    ) -> tuple[float, str, float]:
        """The changed call's seconds, why it does not agree, and by how much."""
        for entry in of:
            entry.checks += 1
        try:
            with live.without_a_trace(snapshot):
                output, took = live.timed(changes)
        except (Exception, HasEffects) as error:
            self._stop_if_lasting(error)
            return live.seconds, _failure(error), 0.0
        skips = any(it.name == "skip_padding" for it in live.asked if it in changes)
        size = outputs.difference(plain, output, live.inputs if skips else None)
        for entry in of:
            entry.difference = max(entry.difference, size)
        self._layouts[live.kind] = outputs.layout_of(plain)
        allowed = rounding_of(live.model, live.device) if {*changes} <= {*live.asked} else FLOAT32
        return took, f"The outputs changed by {percent(size)}." if size > allowed else "", size

    def _probed(self, changes: list[Change], live: Live, snapshot: Snapshot) -> str:
        if self._is_probed or not any(it.separates_rows for it in changes):
            return ""
        try:
            with live.without_a_trace(snapshot, is_watched=True):
                self._is_probed = not outputs.mixes_rows(live)
        except (Exception, HasEffects) as error:
            self._stop_if_lasting(error)
            return _failure(error)
        return "" if self._is_probed else "A sample's output depends on the others in its batch."


def _failure(error: BaseException) -> str:
    """Without the error's own message, which may quote the data."""
    if isinstance(error, HasEffects):
        return "On some inputs, the model has effects."
    return str(error) if type(error) is DoesNotFit else f"The model raised {type(error).__name__}."
