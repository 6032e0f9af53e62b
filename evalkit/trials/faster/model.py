"""Stands in for the validation calls of one model.

The loop gets a changed output only if a call of the same kind, with the model as it is now, has
agreed with the plain one. The budget decides how soon that is checked, and never whether.
"""

import traceback
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.errors import is_out_of_memory
from evalkit.base.text import percent
from evalkit.base.torch_private import global_forward_hooks
from evalkit.changes.change import Change
from evalkit.trials.agreement import FLOAT32
from evalkit.trials.effects import why_only_once
from evalkit.trials.faster import outputs
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.contest import Contest, Schedule
from evalkit.trials.faster.ledger import ALL, ROUNDING, Entry, Ledger
from evalkit.trials.faster.rescue import Rescue, rescued
from evalkit.trials.faster.reuse import Kept, Reuse, Store
from evalkit.trials.faster.snapshot import Snapshot

_PATIENCE = 3  # calls with effects. The first may only fill a cache, or log a warning.


class Model:
    """It keeps the module alive only through `snapshot`, which may be dropped at any time."""

    def __init__(
        self, module: Module, ledger: Ledger, offered: Collection[str], method: str
    ) -> None:
        self._name, self._ledger, self._method = type(module).__name__, ledger, method
        self._offered, self._token = frozenset(offered), object()
        self._contest = Contest(ledger, self._entry, offered)
        self._store = Store(ledger, self._entry(Reuse))
        self._store.is_off = Reuse.name not in offered
        self._reuses = Schedule()
        self.snapshot: Snapshot | None = None
        self._state = b"", b""  # of the model, as it was checked
        self._pieces: dict[Hashable, int] = {}  # the sizes that have rescued each kind of call
        self._left_alone, self._strikes = "", 0
        self._is_watched = False  # a call has been, and had no effects
        self._wants_a_trial = method != "__call__"
        self.calls, self._next_look = 0, 1
        self._rate = 0.0  # of the last plain call: seconds for an element of its inputs
        self.seconds = 0.0  # of the last plain call
        self.steps = -1  # signs of training that it has been told of
        self._is_frozen = False  # in a program that trains, so its outputs may be trained on
        self._will_repeat = False  # it is frozen, and not just waiting for the first step
        self._learns = self._has_a_frozen_part = self._is_discrete = False
        self._has_moved = False  # without an optimiser, as an average of weights does

    def _entry(self, change: type[Change] | str) -> Entry:
        return self._ledger.entry(self._token, self._name, change)

    @property
    def for_its_parts(self) -> frozenset[str]:
        """The changes that do not fit it, and that its submodules may try."""
        # Some part of a model that learns may be frozen. Without an optimiser, none is known to be.
        reuse = {Reuse.name} if self._learns or self._left_alone else set()
        if self._is_discrete:
            return self._offered & reuse
        if self._left_alone or self._has_a_frozen_part:
            return self._offered
        if self._contest.winners:
            return frozenset()
        return self._offered & (self._contest.passed_on | reuse)

    @property
    def was_rescued(self) -> bool:
        return bool(self._pieces)

    def begin_a_pass(self) -> None:
        """Hooks may have gone, and more time may be left. Effects seldom go."""
        self._next_look, self.snapshot = self.calls, None
        self._left_alone = self._left_alone if self._strikes >= _PATIENCE else ""
        self._store.begin_a_pass()

    def meet_training(self, module: Module, trains: bool, learning: set[int]) -> None:
        """`learning` has the ids of the weights that optimisers have."""

        def learns(part: Module) -> bool:
            return any(id(it) in learning and it.requires_grad for it in part.parameters())

        self._learns |= learns(module)
        self._is_frozen = trains and not self._learns
        may_yet_learn = not learning and any(it.requires_grad for it in module.parameters())
        self._will_repeat = self._is_frozen and not may_yet_learn
        if self._learns:
            self._store.turn_off("")
            frozen = sum(_count(it) for it in module.children() if not learns(it))
            self._has_a_frozen_part = 2 * frozen > _count(module)

    def close(self) -> None:
        self.snapshot = None
        self._store.clear()

    def call(self, live: Live) -> Any:
        self.calls += 1
        live.expected = self.seconds if self.calls < self._next_look else 0.0
        try:
            if self._left_alone:
                return self._after_a_plain_call(live, live.plain(), None)
            return self._call(live)
        except Exception as error:
            if error is self._ledger.error:
                raise
            if live.has_begun and live.outcome is None:  # it is the program's own
                if is_out_of_memory(error) and (found := self._rescued(live, error)):
                    return found[0]
                raise
            self._leave_alone(f"Watching it raised {type(error).__name__}.")
        return live.plain() if live.outcome is None else live.outcome[0]

    def _rescued(self, live: Live, error: Exception) -> tuple[Any] | None:
        if self._left_alone or self._strikes or (snapshot := self._current(live)) is None:
            return None
        traceback.clear_frames(error.__traceback__)  # they hold what did not fit
        return rescued(live, snapshot, self._entry(Rescue), self._pieces)

    def _call(self, live: Live) -> Any:
        contest, store = self._contest, self._store
        if not store.is_off and (self._will_repeat or store.has_repeats or store.is_due(live)):
            store.meet(live)
        reuses = not store.is_off and (self._will_repeat or store.has_repeats)
        reuses = reuses and store.is_worth_a_look(live, self.seconds)
        uses = bool(contest.winners) and self._may_use(live)
        tries = self._wants_a_trial or (bool(live.asked) and self.calls == 1)
        if not (reuses or uses or tries) or (snapshot := self._current(live)) is None:
            return self._after_a_plain_call(live, live.plain(), None)
        key = store.key(live, snapshot) if reuses else None
        kept = store.get(key) if key and self._is_watched else None
        if kept and not self._reuses.is_due(live.kind):
            return self._reused(live, kept)
        is_due = contest.schedule.is_due(live.kind)
        if uses and self._is_watched and not (is_due or tries or kept):
            live.expected = self.seconds / contest.gain
            if found := contest.use(live, snapshot):
                if key:
                    store.put(key, found[0], live.seconds)
                return found[0]
            output = live.plain()
            contest.drop_all("It failed on a later call, which then ran without it.")
            return output
        is_first, rate, live.expected = not self._is_watched, self._rate, 0.0
        output, effect = live.guarded(snapshot, is_watched=is_first)
        if effect:
            self._strike(effect)
            return output
        if self._strikes:
            self._entry(ALL).refuse("")
        self._is_watched, self._strikes = True, 0
        if is_first and rate:  # watching made it slow
            live.seconds = min(live.seconds, rate * _size(live))
        if kept:
            self._check_reuse(live, kept, output)
        elif key:
            store.put(key, output, live.seconds)
        if uses and is_due and (live.asked or contest.repays_its_checks):
            contest.check(live, snapshot, output)
            self._wants_a_trial = False
        return self._after_a_plain_call(live, output, snapshot)

    def _may_use(self, live: Live) -> bool:
        """One that the settings asked for may give another output for the padding."""
        contest = self._contest
        return live.may_round and contest.asked <= {*live.asked}

    def _after_a_plain_call(self, live: Live, output: Any, snapshot: Snapshot | None) -> Any:
        """With a snapshot, the call has been seen to have no effects."""
        contest, self.seconds = self._contest, live.seconds
        is_time = self._wants_a_trial or self.calls >= self._next_look or snapshot is not None
        if is_time:
            self._next_look = self.calls + 1 + self.calls // 4
            self._is_discrete = self._method == "__call__" and outputs.is_discrete(output)
        if not is_time or self._left_alone:
            return output
        self._rate = live.seconds / _size(live)
        searches = self._may_search(live)
        change = contest.candidate(live, output, searches)
        if change and snapshot:
            contest.try_out(change, live, snapshot, output)
            change = contest.candidate(live, output, searches)
        self._wants_a_trial = change is not None
        return output

    def _may_search(self, live: Live) -> bool:
        """For changes that round differently."""
        if self._is_discrete:
            why = "It gives ids or labels, which another rounding could flip without a sign."
        elif self._is_frozen and not self._has_moved and self._method == "__call__":
            why = "It does not learn, so its outputs may be trained on. They keep every bit."
        else:
            why = ""
        if live.may_round and self._contest.is_open:
            self._entry(ROUNDING).refuse(why)
        return live.may_round and not (why or self._has_a_frozen_part)

    def _current(self, live: Live) -> Snapshot | None:
        """None if the call has to be left alone."""
        snapshot = self.snapshot
        is_stale = snapshot is None or snapshot.has_changed()
        if why := live.why_not() or _why_not(live.model, is_stale):
            self._leave_alone(why)
            return None
        if is_stale:
            snapshot = self.snapshot = Snapshot.of_a_model(live.model, self._method)
            self._is_watched &= snapshot.signature == self._state[0]
            if (state := (snapshot.signature, snapshot.contents())) != self._state:
                self._has_moved |= self._state[1] not in (b"", state[1])
                self._state, self._reuses, self._pieces = state, Schedule(), {}
                self._contest.start_again()
        return snapshot

    def _strike(self, effect: str) -> None:
        self._is_watched, self._strikes = False, self._strikes + 1
        self._entry(ALL).refuse(effect)
        if self._strikes >= _PATIENCE:
            self._leave_alone(effect)

    def _leave_alone(self, why: str) -> None:
        self._left_alone, self.snapshot = why, None
        self._entry(ALL).refuse(why)

    def _reused(self, live: Live, kept: Kept) -> Any:
        entry = self._store.entry
        entry.calls, entry.seconds = entry.calls + 1, entry.seconds + kept.seconds
        self._reuses.note_a_use(live.kind)
        return kept.output.copy()

    def _check_reuse(self, live: Live, kept: Kept, plain: Any) -> None:
        entry, size = self._store.entry, outputs.difference(plain, kept.output.copy())
        entry.checks, entry.difference = entry.checks + 1, max(entry.difference, size)
        why = f"For the same inputs and weights, the output changed by {percent(size)}."
        if size <= (FLOAT32 if live.may_round else 0.0):
            entry.keep(Reuse(True), live.device.type)
            self._reuses.note_a_check(live.kind)
        elif entry.calls and size > FLOAT32:
            self._ledger.stop_for(entry, why)
        else:
            self._store.turn_off(why)


def _why_not(model: Module, is_new: bool) -> str:
    if any(global_forward_hooks().values()):
        return "There are global hooks, which would be called again."
    if is_new and any(isinstance(it, torch.jit.ScriptModule) for it in model.modules()):
        return "It is TorchScript, whose effects cannot be seen."
    reason = why_only_once(model) if is_new else ""
    return reason and f"{reason[0].upper()}{reason[1:]}."


def _count(module: Module) -> int:
    return sum(it.numel() for it in module.parameters() if not torch.nn.parameter.is_lazy(it))


def _size(live: Live) -> int:
    return live.packed.nbytes or 1
