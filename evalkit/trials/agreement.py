"""Whether two runs gave the same scores, to the rounding of the type that they are in."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.text import shortened

FLOAT32 = 1e-5
_BY_WIDTH = {1: 0.25, 2: 2e-2, 4: FLOAT32}  # bytes of a float, to its relative tolerance
_FLOAT64 = 1e-9

_TIMING = re.compile(
    r"(^|[_/. -])(runtime|time|seconds|secs?|ms|elapsed|duration|latency|throughput|fps"
    r"|per[_ ](second|sec|s))$",
    re.IGNORECASE,
)
_SCORE = re.compile(
    r"(^|[_/. -])(loss|err(or)?|mae|r?mse|mape|acc(uracy)?|f1|score)[_/. -]", re.IGNORECASE
)


def without_timings(scores: Any, left_out: set[str]) -> Any:
    """Frameworks return speeds beside scores, such as `eval_samples_per_second`."""
    if type(scores) in (list, tuple):
        return [without_timings(value, left_out) for value in scores]
    if not isinstance(scores, Mapping):
        return scores
    timings = {key for key in scores if _TIMING.search(str(key)) and not _SCORE.search(str(key))}
    left_out.update(map(str, timings))
    return {k: without_timings(v, left_out) for k, v in scores.items() if k not in timings}


class Difference(NamedTuple):
    where: str
    size: float
    allowed: bool
    detail: str


def worst_difference(first: Any, second: Any, tolerances: Mapping[str | None, float]) -> Difference:
    """`tolerances` are relative: by the name of a score, or under None for all."""
    found = _differences(first, second, "", tolerances.get(None, 0.0), tolerances)
    return max(found, key=lambda it: (not it.allowed, it.size), default=Difference("", 0, True, ""))


def _differences(
    first: Any, second: Any, where: str, tolerance: float, by_name: Mapping[Any, float]
) -> Iterator[Difference]:
    if _is_numeric(first) and _is_numeric(second):
        yield _numeric(first, second, where, tolerance)
        return
    ours, theirs = _parts(first), _parts(second)
    if ours is not None and theirs is not None and ours.keys() == theirs.keys():
        for key, value in ours.items():
            own = max(tolerance, by_name.get(key, 0.0))
            yield from _differences(value, theirs[key], f"{where}.{key}".lstrip("."), own, {})
    elif ours is not None or theirs is not None or not np.array_equal(first, second):
        yield Difference(where, np.inf, False, f"{_shown(first)} against {_shown(second)}")


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):  # its first value would look like the score that differs
        return f"a dict with the keys {shortened(', '.join(map(str, value)), 80)}"
    return shortened(repr(value), 40)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "to_dict"):  # pandas
        return value.to_dict()
    plain = not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    plain = plain or dataclasses.is_dataclass(value)
    return vars(value) if plain and hasattr(value, "__dict__") else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Number | torch.Tensor)


def _numeric(first: Any, second: Any, where: str, tolerance: float) -> Difference:
    (a, ours), (b, theirs) = _array(first), _array(second)
    if a.squeeze().shape != b.squeeze().shape:
        return Difference(where, np.inf, False, f"the shape {a.shape} against {b.shape}")
    a, b = a.reshape(-1), b.reshape(-1)
    same = (a == b) | ((a != a) & (b != b))
    if same.all():
        return Difference(where, 0.0, True, "")
    a, b = a[~same], b[~same]
    gaps = np.nan_to_num(np.abs(a * 1.0 - b * 1.0), nan=np.inf, posinf=np.inf)
    rounding = max(ours, theirs) and max(ours, theirs, tolerance)  # counts must be equal
    allowed = np.isfinite(gaps) & (gaps <= rounding * np.maximum(np.abs(a * 1.0), 1e-3))
    at = int(np.argmax(np.where(allowed, -1, gaps)) if not allowed.all() else np.argmax(gaps))
    return Difference(
        where, float(gaps[at]), bool(allowed.all()), f"{a[at]:.10g} against {b[at]:.10g}"
    )


def _array(value: Any) -> tuple[Any, float]:
    """The value in NumPy, and the relative error that rounding in its own type explains."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().as_subclass(torch.Tensor).cpu()
        if tensor.is_floating_point():
            return tensor.double().numpy(), _BY_WIDTH.get(tensor.element_size(), _FLOAT64)
        value = tensor.numpy()
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return array, 0.0
    array = array if array.dtype.kind in "fc" else array.astype(float)
    was_single = isinstance(value, float) and _fills_a_float32(value)
    return array, FLOAT32 if was_single else _BY_WIDTH.get(array.itemsize, _FLOAT64)


def _fills_a_float32(value: float) -> bool:
    """As `.item()` of a float32 does: 24 bits hold it, and it is not just a round number."""
    with np.errstate(over="ignore"):
        return float(np.float32(value)) == value and value != round(value, 6)
