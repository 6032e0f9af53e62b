"""Whether more of a score is better. A metric declares that, and it is never read from a name."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from evalkit.metrics.adapters import directions, library_of
from evalkit.metrics.composed import Apply, Mean, PerBatch
from evalkit.metrics.means import losses

# Each of these grows with the values that it is given.
_KEEP_THE_DIRECTION = (
    *(list, sum, min, max, statistics.mean, statistics.fmean, statistics.median),
    *(np.sum, np.mean, np.nanmean, np.median),
)


def direction_of(metric: Any, path: tuple[str, ...] = ()) -> int:
    """1 if higher is better, -1 if lower is, and 0 if that is not known.

    `metric` is as the user gave it, or as adapted, and needs no update first. `path` is the keys
    inside its score, such as `("accuracy",)`, and is empty for a plain number.
    """
    if hasattr(type(metric), "stands_for_given"):
        return direction_of(metric.given, path)
    if (known := directions.overruled(metric)) is not None:
        return known
    if (declared := _declared(metric, path)) is not None:
        return declared
    if library_of(metric):
        sources = directions.sources(metric, path)
        found = {direction_of(*source) for source in sources} or {directions.listed(metric)}
        return found.pop() if len(found) == 1 else 0
    if isinstance(metric, Apply) and metric._named:
        members = {str(name): member for name, member in metric._members.items()}
        return direction_of(members.get(path[0]), path[1:]) if path else 0
    if isinstance(metric, PerBatch) and metric._reduce not in _KEEP_THE_DIRECTION:
        return 0
    if isinstance(metric, Mean | PerBatch):
        return direction_of(losses.without_partial(metric._inner), path)
    if isinstance(metric, Apply) or _is_adapter(metric):
        return direction_of(metric._inner, path)
    return -1 if losses.is_loss(losses.without_partial(metric)) else 0


def _is_adapter(metric: Any) -> bool:
    return type(metric).__module__.startswith("evalkit.metrics.adapters.")


def _declared(metric: Any, path: tuple[str, ...]) -> int | None:
    """None if it declares nothing. A bool holds for everything below the key that has it."""
    declared = getattr(metric, "higher_is_better", None)
    if not isinstance(declared, bool | np.bool_ | Mapping):
        return None
    for key in path:
        if isinstance(declared, Mapping):
            declared = {str(name): it for name, it in declared.items()}.get(str(key))
    if not isinstance(declared, bool | np.bool_):
        return 0
    return 1 if declared else -1
