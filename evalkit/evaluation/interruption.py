"""What is left of an `evaluate` after Ctrl-C."""

import contextlib
import time

from evalkit.evaluation.result import Result
from evalkit.pool.core import Pool
from evalkit.pool.peeking import Snapshot

_PATIENCE = 0.5  # seconds for the workers to catch up


def score_so_far(pool: Pool) -> Snapshot:
    """Or else the last running score, if a metric was cut short or its workers are far behind."""
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(Exception):
        while pool.ranks is None and not pool.is_up_to_date() and time.monotonic() < deadline:
            time.sleep(0.005)
    return pool.last_snapshot


def hand_over(result: Result, interrupt: KeyboardInterrupt) -> None:
    interrupt.result = result  # type: ignore[attr-defined]
    interrupt.add_note(
        f"So far, {result._heading()}. The result with its profile is this exception's .result, "
        "which in a notebook is sys.last_value.result."
    )
