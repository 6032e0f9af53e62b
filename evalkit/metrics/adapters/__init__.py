"""Brings the metrics of torchmetrics, torcheval, ignite and MONAI under evalkit's contract.

A library is recognised by its classes' modules, so none is imported unless the user already has.
Duck typing would not do: ignite answers every `hasattr`, and `len` of a MONAI metric is a
collective.

Their own sync across ranks is turned off. These are mergeable: torchmetrics' own classes whose
states are sums and lists, and a collection of them with `compute_groups=False`; torcheval's own
classes without lists or windows; and MONAI's own per-sample metrics.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from evalkit.base.errors import InputError
from evalkit.base.versions import check_versions

_LIBRARIES = {
    "torchmetrics.metric": "torchmetrics",
    "torchmetrics.collections": "torchmetrics",
    "torchmetrics.wrappers.tracker": "torchmetrics",
    "torcheval.metrics.metric": "torcheval",
    "ignite.metrics.metric": "ignite",
    "monai.metrics.metric": "monai",
    "monai.metrics.cumulative_average": "monai",
}


def library_of(metric: object) -> str | None:
    modules = (base.__module__ for base in type(metric).__mro__)
    return next((_LIBRARIES[module] for module in modules if module in _LIBRARIES), None)


def adapter_for(library: str) -> ModuleType:
    check_versions(library)
    return import_module(f"{__name__}.for_{library}")


def adapt(metric: Any, name: str) -> Any:
    """`metric` with `update`, `compute` and `reset`. It is neither copied nor changed."""
    if isinstance(metric, type):
        raise InputError(
            f"The metric {name!r} is a class. Pass an instance: {metric.__name__}(...)."
        )
    if library := library_of(metric):
        return adapter_for(library).adapt(metric, name)
    missing = [m for m in ("update", "compute", "reset") if not callable(getattr(metric, m, None))]
    if missing:
        wrap = " For a function, use metrics.PerBatch(fn) or metrics.Mean(fn)."
        raise InputError(
            f"The metric {name!r}, a {type(metric).__name__}, has no {' or '.join(missing)} "
            "method. A metric needs update(*args), compute() and reset()."
            + (wrap if callable(metric) else "")
        )
    return metric


def refused(metric: object, name: str, reason: str) -> InputError:
    return InputError(f"The metric {name!r}, a {type(metric).__name__}, cannot be used: {reason}")


def is_stock(metric: object, library: str, *methods: str) -> bool:
    """Whether these methods are the library's own, which are known to be safe to merge."""
    for method in methods:
        owner = next((base for base in type(metric).__mro__ if method in vars(base)), object)
        if not owner.__module__.startswith(library + "."):
            return False
    return True
