"""What each change has won, what the checks have cost, and what may still be spent on them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NoReturn

from msgspec.structs import replace

from evalkit.base.errors import EvalkitError
from evalkit.base.system.machine import free_memory
from evalkit.changes.change import Change
from evalkit.timing.labels import printable
from evalkit.timing.record import Applied, Faster
from evalkit.timing.recorder import Active

ALL, ROUNDING = "every change", "those that round"
_RISKED = 0.03  # of validation's time, for trials that may win nothing
_INVESTED = 0.25  # of the time that has been saved
_HELD = 0.1  # of the free memory, for outputs and batches
_NEVER_USED = "It agreed, but no later call could use it."


@dataclasses.dataclass(eq=False)
class Entry:
    change: str
    target: str
    kind: str = ""
    status: Any = "left alone"
    note: str = ""
    calls: int = 0
    seconds: float = 0.0
    checks: int = 0
    difference: float = 0.0

    def keep(self, change: Change, device: str) -> None:
        self.change, self.status, self.note = str(change), "kept", change.for_good(device)

    def refuse(self, why: str) -> None:
        self.status, self.note = "dropped" if self.checks or self.calls else "left alone", why


class Ledger:
    def __init__(self) -> None:
        self.seconds = self.cost = 0.0
        self.room = _HELD * free_memory()  # bytes
        self.error: EvalkitError | None = None
        self._entries: dict[tuple[object, str], Entry] = {}

    def entry(self, owner: object, target: str, change: type[Change] | str) -> Entry:
        """For one change, or for several that go by a name."""
        name = change if isinstance(change, str) else change.name
        kind = "" if isinstance(change, str) else change.kind_of_finding or name
        if (owner, name) not in self._entries:
            self._entries[owner, name] = Entry(name, printable(target), kind)
        return self._entries[owner, name]

    def can_spend(self, seconds: float, seconds_left: float, calls_to_come: int) -> bool:
        """On a trial of one call. `seconds_left` is what the rest of this pass will take."""
        saved = sum(it.seconds for it in self._entries.values())
        risked = _RISKED * (self.seconds - self.cost + seconds_left)
        return calls_to_come * _RISKED >= 0.5 and self.cost + seconds <= risked + _INVESTED * saved

    def stop(self, why: str) -> NoReturn:
        """The error is kept, as the program may catch it and go on."""
        self.error = EvalkitError(f"faster() cannot vouch for this run. {why}")
        raise self.error

    def stop_for(self, entry: Entry, why: str) -> NoReturn:
        entry.refuse("It failed a check after it had been used.")
        self.stop(
            f"{why} The loop has had {entry.calls:,} outputs of {entry.target} from "
            f"{entry.change}, which may be wrong. Run it without faster()."
        )

    def tell_profiles(self) -> None:
        """Each that is running gets what is done from now on."""
        for recorder in Active.recorders:
            if recorder.faster is None:
                before = {it: dataclasses.replace(it) for it in self._entries.values()}
                recorder.faster = functools.partial(self.so_far, before, self.seconds, self.cost)

    def so_far(
        self, before: Mapping[Entry, Entry] = {}, seconds: float = 0.0, cost: float = 0.0
    ) -> Faster:
        """Like models, such as those of several folds, share their rows."""
        rows: dict[tuple[str, ...], Applied] = {}
        for it in list(self._entries.values()):
            status, note = it.status, it.note
            if status == "kept" and not it.calls:
                status, note = "dropped", _NEVER_USED
            key, old = (it.change, it.target, status, note), before.get(it, Entry("", ""))
            row = rows.get(key) or Applied(it.change, it.target, status, note=note, kind=it.kind)
            rows[key] = replace(
                row,
                calls=row.calls + it.calls - old.calls,
                seconds=row.seconds + max(it.seconds - old.seconds, 0.0),
                checks=row.checks + it.checks - old.checks,
                difference=max(row.difference, it.difference),
            )
        changes = tuple(it for it in rows.values() if it.note)
        return Faster(changes, max(self.seconds - seconds, 0.0), self.cost - cost)
