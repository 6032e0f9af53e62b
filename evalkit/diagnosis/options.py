"""Which of a run's options controls the work that a finding is about."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evalkit.base.option_names import SETTINGS
from evalkit.base.text import shortened
from evalkit.diagnosis.causes import total
from evalkit.diagnosis.hotspots import quoted
from evalkit.timing.record import ModelCalls, Option, Record, Sample, Stack

_SENTENCES = {  # the most telling kind first
    "switch": "It runs because of {}.",
    "period": "{} sets how often it runs.",
    "limit": "{} is the limit of its search.",
    "bound": "{} sets how many times it runs.",
    "callback": "",
    "test": "Whether it runs depends on {}.",
}
_FOR_VALIDATION = re.compile("eval|val|test|predict|infer", re.I)


class Control(NamedTuple):
    option: Option | None = None
    sentence: str = ""


def named(option: Option) -> str:
    return f"`{shortened(option, 100)}`"


def is_for_validation(option: Option) -> bool:
    return _FOR_VALIDATION.search(f"{option.owner} {option.name}") is not None


class Options:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._places: defaultdict[tuple[str, str, str], list[Option]] = defaultdict(list)
        for option in (it for it in record.options if it.how != "named"):
            self._places[option.owner, option.name, option.value].append(option)

    def _around(self, stacks: Iterable[Stack]) -> list[list[Option]]:
        stacks = list(stacks)
        return [it for it in self._places.values() if any(_controls(it, one) for one in stacks)]

    def around_the_model(self, how: str) -> list[Option]:
        around = self._around(it.stack for it in self._record.model_calls)
        return [it for places in around for it in places if it.how == how]

    def of(self, samples: Sequence[Sample], about: ModelCalls | None = None) -> Control:
        """The option that controls most of these samples, and the least of all else.

        One that other model calls are under too would turn validation itself off.
        """
        others = (it for it in self._record.model_calls if not (about and it.frozen))
        whole, ruled_out = total(samples), self._around(it.stack for it in others)
        found: list[tuple[float, float, Option]] = []
        for places in (it for it in self._places.values() if it not in ruled_out):
            own = total(it for it in samples if _controls(places, it.stack))
            if own > whole / 2:
                every = total(it for it in self._record.samples if _controls(places, it.stack))
                found.append((own, every - own, min(places, key=_order)))
        most = max((own for own, *_ in found), default=0.0)
        close = [it for it in found if it[0] > 0.8 * most]
        best = min(close, key=lambda it: (_order(it[2]), round(it[1] / whole, 1)), default=None)
        if best is None:
            return Control()
        callbacks = [self._in_words(it) for *_, it in found if it.how == "callback"][-1:]
        sentences = (*callbacks, _SENTENCES[best[2].how].format(named(best[2])))
        return Control(best[2], " ".join(filter(None, sentences)))

    def _in_words(self, callback: Option) -> str:
        lines = (f", which is added at {quoted(self._record.frames[at])}" for at in callback.added)
        return f"That is the work of the callback {named(callback)}{next(lines, '')}."

    def all_called(self, setting: str) -> list[Option]:
        """By their names. Those that are named for validation come first, then the outermost."""
        options = (it for it in self._record.options if it.how == "named")
        found = (it for it in options if re.search(SETTINGS[setting], it.name, re.I))
        kept = [it for it in found if "train" not in it.name.lower()]
        return sorted(kept, key=lambda it: not _FOR_VALIDATION.search(it.name))

    def with_value(self, setting: str, *values: object) -> Option | None:
        return next((it for it in self.all_called(setting) if it.value in map(str, values)), None)


def _controls(places: list[Option], stack: Stack) -> bool:
    return any(all(at in stack for at in it.frames) for it in places)


def _order(option: Option) -> int:
    return list(_SENTENCES).index(option.how)
