"""Where on the timeline a finding, or a row of a table, is."""

from typing import NamedTuple

from evalkit.timing.phases import Phase
from evalkit.timing.record import CALLER


class Place(NamedTuple):
    """Each field that is given narrows it down."""

    phase: str | None = None
    names: tuple[str, ...] = ()  # of the phase's parts
    lane: int = CALLER
    line: tuple[str, int] | None = None  # a file, and a line of it
    batch: int | None = None  # a row of `Record.batches`


def parts(*of_one_phase: Phase) -> Place:
    return Place(of_one_phase[0].label.phase, tuple(it.label.name for it in of_one_phase))
