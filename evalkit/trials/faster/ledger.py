"""What each change has won, what the checks have cost, and what may still be spent on them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

from evalkit.base.errors import EvalkitError
from evalkit.base.system.machine import free_memory
from evalkit.changes.change import Change
from evalkit.timing.labels import printable
from evalkit.timing.record import Applied, Faster

_RISKED = 0.03  # of validation's time, for trials that may win nothing
_INVESTED = 0.5  # of the time that has been saved
_HELD = 0.1  # of the free memory, for outputs and batches


@dataclass(eq=False)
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

    def entry(self, owner: object, target: str, change: type[Change] | None) -> Entry:
        """Without a change, it is about all of them."""
        name, kind = (change.name, change.kind_of_finding or change.name) if change else ("all", "")
        if (owner, name) not in self._entries:
            self._entries[owner, name] = Entry(name, printable(target), kind)
        return self._entries[owner, name]

    def can_spend(self, seconds: float, seconds_left: float = 0.0) -> bool:
        """`seconds_left` is what the rest of this pass will take."""
        saved = sum(it.seconds for it in self._entries.values())
        risked = _RISKED * (self.seconds - self.cost + seconds_left)
        return self.cost + seconds <= risked + _INVESTED * saved

    def stop(self, entry: Entry, what: str) -> NoReturn:
        """The error is kept, as the program may catch it and go on."""
        entry.refuse("It failed a check after it had been used.")
        self.error = EvalkitError(
            f"faster() cannot vouch for this run: {what} The loop has had {entry.calls:,} outputs "
            f"of {entry.target} from {entry.change}, which may be wrong. Run it without faster()."
        )
        raise self.error

    def so_far(self, since: Faster | None = None) -> Faster:
        """Like models, such as those of several folds, share their rows."""
        rows: dict[tuple[str, ...], list[Entry]] = {}
        for it in list(self._entries.values()):
            if it.note:
                rows.setdefault((it.change, it.target, it.status, it.note), []).append(it)
        calls, seconds, checks = Counter[Any](), Counter[Any](), Counter[Any]()
        for old in since.changes if since else ():
            key = old.change, old.target
            calls[key], seconds[key], checks[key] = old.calls, old.seconds, old.checks  # type: ignore[assignment]
        changes = (
            Applied(
                change,
                target,
                like[0].status,
                max(sum(it.calls for it in like) - calls[change, target], 0),
                max(sum(it.seconds for it in like) - seconds[change, target], 0.0),
                max(sum(it.checks for it in like) - checks[change, target], 0),
                max(it.difference for it in like),
                note,
                like[0].kind,
            )
            for (change, target, _, note), like in rows.items()
        )
        since = since or Faster((), 0.0, 0.0)
        return Faster(tuple(changes), self.seconds - since.seconds, self.cost - since.cost)
