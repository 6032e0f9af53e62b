"""Gives a frozen model's output again, when it is called with the same inputs."""

import math
from typing import Any, NamedTuple

from evalkit.base import clock
from evalkit.batches.fingerprints import digest, fingerprint
from evalkit.batches.packing import pack
from evalkit.changes.change import Alters, Change
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.ledger import Entry, Ledger
from evalkit.trials.faster.snapshot import Snapshot
from evalkit.trials.faster.spares import Spare

_MOST_SEEN, _FIRST_CALLS = 200_000, 4
_DEAREST, _ON_SPEC = 0.5, 0.1  # of a call, for reading the weights: with repeats, and before any
_TOO_DEAR = (
    "Its calls repeat, but it takes too long to see that its weights are the same. If they never "
    "change, compute its outputs once and keep them."
)


class Reuse(Change):
    name, alters, kind_of_finding = "reuse", Alters.TIMING, "repeated-call"

    def for_good(self, device: str) -> str:
        return "Compute this model's outputs once, and keep them."


class Kept(NamedTuple):
    output: Spare
    seconds: float


class Store:
    """Every look-up reads all the weights, as they may have been written through `.data`."""

    def __init__(self, ledger: Ledger, entry: Entry) -> None:
        self._ledger, self.entry = ledger, entry
        self._seen, self._glance = set[tuple[bytes, int]](), 0
        self._kept: dict[bytes, Kept] = {}
        self._state, self._reading = b"", 0.0  # of the model, and the seconds to read it
        self._inputs: set[bytes] = set()  # that were looked up since the state last changed
        self._was_found = False  # one of them
        self._met = 0  # calls of this pass
        self._in_vain = 0  # times that the state has changed since an output was given again
        self.has_repeats = self.is_off = False

    def begin_a_pass(self) -> None:
        self._met = 0

    def is_due(self, live: Live) -> bool:
        """Passes that repeat begin alike, so it is enough to look for that in their first calls."""
        return self._met < _FIRST_CALLS or not live.expected

    def meet(self, live: Live) -> None:
        """A glance at the last weights tells most checkpoints apart, and spares reading all."""
        if not self._met:
            self._glance = fingerprint(list(live.model.parameters())[-2:])
        self._met += 1
        self.has_repeats |= (call := (live.content, self._glance)) in self._seen
        if len(self._seen) < _MOST_SEEN:
            self._seen.add(call)

    def is_worth_a_look(self, live: Live, call_seconds: float) -> bool:
        """If the weights are slow to read, one output must be found again before more are kept."""
        is_likely = self._was_found or not self._inputs or live.content in self._inputs
        share = _DEAREST if self.has_repeats and is_likely else _ON_SPEC
        is_worth = self._reading <= share * call_seconds
        if self.has_repeats and not (is_worth or self.entry.note):
            self.entry.refuse(_TOO_DEAR)
        return is_worth

    def key(self, live: Live, snapshot: Snapshot) -> bytes | None:
        began, snapshot = clock.now(), snapshot.widened()
        state = snapshot.signature + snapshot.contents()
        self._reading = min(clock.now() - began, self._reading or math.inf)
        if state != self._state:
            self._in_vain += bool(self._kept)
            self._state = state
            self.clear()
            if self._in_vain > 1:
                self.turn_off("")
        self._inputs.add(live.content)
        return None if self.is_off else digest([live.content, live.modes, repr(live.may_round)])

    def get(self, key: bytes) -> Kept | None:
        if kept := self._kept.get(key):
            self._in_vain, self._was_found = 0, True
        return kept

    def put(self, key: bytes, output: Any, seconds: float) -> None:
        packed = pack([output])
        if packed.nbytes <= self._ledger.room:
            self._ledger.room -= packed.nbytes
            self._kept[key] = Kept(Spare(packed), seconds)
        elif not self.entry.note:
            self.entry.refuse("Its outputs do not fit in a tenth of the free memory.")

    def turn_off(self, why: str) -> None:
        self.is_off = True
        self._seen.clear()
        self.clear()
        if why:
            self.entry.refuse(why)

    def clear(self) -> None:
        self._ledger.room += sum(it.output.nbytes for it in self._kept.values())
        self._kept, self._inputs, self._was_found = {}, set(), False
