from collections.abc import Iterable
from typing import Any

from evalkit.base.errors import InputError
from evalkit.batches.lengths import find_length, sizes_in
from evalkit.changes.change import Alters, Change, Code, Job, Options
from evalkit.data.plans import Plan, indices_in, longest_first, spread
from evalkit.data.reading import of_each
from evalkit.data.rebuilding import loading, why_no_plan
from evalkit.data.replanned import replanned
from evalkit.timing.phases import Phase

_SORTING = Phase("data", "sorting")


class SortBy(Change):
    """`sample -> length`, or "length" to look for one. The longest come first, and each sample is
    read once more."""

    name, alters, phase, order = "sort_by", Alters.BATCHES, "", 2
    kind_of_finding = "padding"

    def checked(self, value: Any) -> Any:
        if not callable(value) and value != "length":
            raise InputError(
                "sort_by must be 'length', or a function of one sample, such as "
                f"lambda sample: len(sample['input_ids']), not {value!r}."
            )
        return value

    def __str__(self) -> str:
        return "sorted"

    @classmethod
    def why_not(cls, loader: Any) -> str:
        return why_no_plan(loader)

    @classmethod
    def ladders(cls, job: Job) -> Iterable[Iterable[Options]]:
        """Batches of one have no padding, so there it can only pay with larger ones."""
        if job.length is None:
            return ()
        larger = {"batch_size": 4} if job.batch_size == 1 else {}
        return [[{cls.name: job.length, **larger}]]

    def on_plan(self, plan: Plan, source: Any) -> Plan:
        try:
            with _SORTING:
                indices = indices_in(plan)
                length = self.value if callable(self.value) else _length_in(indices, source)
                return longest_first(plan, of_each(length, indices, source))
        except LookupError as error:
            error.add_note(
                "sort_by gets one sample of the loader's dataset. Under Trainer, that has only the "
                "columns that the model takes, such as input_ids."
            )
            raise

    def on_loader(self, loader: Any) -> Any:
        return loading(loader, replanned(loader, self.on_plan))

    def for_good(self, device: str) -> str:
        return "Sort the samples by length."

    def code(self, device: str) -> Code:
        return Code("# The samples come in another order, so take targets and ids from each batch.")


def _length_in(indices: list[Any], source: Any) -> Any:
    if found := find_length(list(of_each(sizes_in, spread(indices, 256), source))):
        return found
    raise InputError(
        "sort_by='length' found no part of the samples whose length varies. If they are padded "
        "already, pass a function, such as lambda sample: sum(sample['attention_mask'])."
    )
