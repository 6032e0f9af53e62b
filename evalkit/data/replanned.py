"""A batch sampler that gives a function of another one's plan, anew for each pass."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from evalkit.base.random_state import fixed_seed
from evalkit.base.torch_private import loader_copy
from evalkit.data.loaders import double_of
from evalkit.data.plans import Plan
from evalkit.data.rebuilding import batch_size_of


class _Recipe(NamedTuple):
    loader: Any
    function: Callable[[Plan, Any], Plan]
    size: int


def replanned(loader: Any, function: Callable[[Plan, Any], Plan], size: int = 0) -> "Replanned":
    """Gives `function(plan, loader)`. Without a `size`, that keeps the sizes of the batches."""
    recipe = _Recipe(loader_copy(loader), function, size)
    sampler: Replanned = object.__new__(type("Replanned", (Replanned,), {"_recipe": recipe}))
    sampler._original = loader.batch_sampler
    return sampler


class Replanned:
    """What it does not have itself is the original's, such as `drop_last` and `set_epoch`.

    A framework makes a batch sampler anew by calling its class, so each has a class of its own,
    which knows the recipe.
    """

    _recipe: ClassVar[_Recipe]

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        """The original is made anew in the same way, with its own batch size."""
        old = self._recipe.loader.batch_sampler
        self._original = type(old)(sampler, batch_size=old.batch_size, drop_last=drop_last)

    def __reduce__(self) -> tuple[Any, ...]:
        loader, function, size = self._recipe
        return replanned, (loader_copy(loader, batch_sampler=self._original), function, size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    @property
    def batch_size(self) -> int | None:
        return self._recipe.size or batch_size_of(self._recipe.loader)

    @property
    def sampler(self) -> Iterable[Any]:
        return self._original.sampler

    @sampler.setter
    def sampler(self, sampler: Iterable[Any]) -> None:
        self._original = copy.copy(self._original)
        self._original.sampler = sampler

    def __iter__(self) -> Iterator[list[Any]]:
        yield from self._changed([list(batch) for batch in self._original])

    def __len__(self) -> int:
        with fixed_seed():
            return len(self._outline())

    def _changed(self, plan: Plan) -> Plan:
        return self._recipe.function(plan, self._recipe.loader)

    def _outline(self) -> Plan:
        """A plan with batches of the right sizes, for which no sample has to be read."""
        inner = self._original
        plan = inner._outline() if isinstance(inner, Replanned) else [*map(list, double_of(inner))]
        return self._changed(plan) if self._recipe.size else plan
