"""What the adapters share."""

from evalkit.base.errors import InputError


def refused(metric: object, name: str, reason: str) -> InputError:
    return InputError(f"The metric {name!r}, a {type(metric).__name__}, cannot be used: {reason}")


def is_stock(metric: object, library: str, *methods: str) -> bool:
    """Whether these methods are the library's own, which are known to be safe to merge."""
    for method in methods:
        owner = next((base for base in type(metric).__mro__ if method in vars(base)), object)
        if not owner.__module__.startswith(library + "."):
            return False
    return True
