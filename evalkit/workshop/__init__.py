"""What the lessons lean on: exercise checks, a few teaching aids, and the set-up check.

Attendees run `python -m evalkit.workshop` before they start.
"""

from evalkit.workshop.aids import (
    error_bars,
    hardware,
    padding,
    some_gpu,
    strategy_map,
)
from evalkit.workshop.checking import check, hint, solution
from evalkit.workshop.syncing import syncs

__all__ = [
    "check",
    "error_bars",
    "hardware",
    "hint",
    "padding",
    "solution",
    "some_gpu",
    "strategy_map",
    "syncs",
]
