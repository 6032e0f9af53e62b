"""Finds out which ranks hold the same dataset.

Usually the datasets' attributes settle it, and nothing is loaded. Otherwise each rank loads a few
samples with a fixed seed. A field that changes from one load to the next is random, and is not
compared.
"""

import contextlib
import time
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

from evalkit.base.errors import InputError
from evalkit.base.random_state import fixed_seed
from evalkit.batches.fingerprints import Fingerprint, field_fingerprints
from evalkit.data.indexed import Indexed, index_of, warn
from evalkit.data.loaders import length_of
from evalkit.data.reading import in_workers
from evalkit.distributed.gather_scatter import Rounds

_MOST_SAMPLES, _SECONDS = 256, 0.1  # for the loading, which takes at least two samples
_RELOADS = 8
_UNSURE = "evalkit cannot tell whether the ranks hold the same dataset. It assumes that they "

Fields: TypeAlias = dict[str, int | None]  # a fingerprint for each field of a sample


def spread_out(keys: list[Hashable]) -> list[Hashable]:
    """Some of `keys`, in an order in which any first few come from all over the list."""
    golden = (5**0.5 - 1) / 2
    chosen = keys[:: -(-len(keys) // _MOST_SAMPLES) or 1]
    return [chosen[at] for at in sorted(range(len(chosen)), key=lambda at: at * golden % 1)]


def group_ranks(
    rounds: Rounds, source: Indexed, keys: list[Hashable], presharded: bool
) -> list[int]:
    """A number for each rank, equal for ranks to which `keys` mean the same samples."""
    if not keys:
        return [0] * rounds.world_size
    length, state = length_of(source.dataset), Fingerprint(source.dataset)
    # Equal attributes only count if they list the samples. A folder's name would not do.
    lengths, states, listed = rounds.agree((length, state.hash, length in state.lengths), _compared)
    shared = not presharded or source.is_split_by_torch()
    if not any(states) and not any(lengths) and listed and shared:
        return states
    if len(set(lengths)) == rounds.world_size:
        return lengths
    loaded = rounds.gather(own := _first_samples(source, keys))
    samples = (fields for theirs in loaded or () for fields in theirs)
    unread = {name for fields in samples for name, value in fields.items() if value is None}
    random_fields: set[Any] = rounds.broadcast(unread)
    while (at := rounds.broadcast(loaded and _first_difference(loaded, random_fields))) is not None:
        # With the first load, which may be the only one that a rare augmentation changed.
        changing = _changing_fields([own[at], *_samples(source, [keys[at]] * _RELOADS)])
        found = rounds.agree(changing, lambda all_: set().union(*all_)) - random_fields
        if not found:
            break
        random_fields |= found
    groups, telling = rounds.broadcast(loaded and _groups(loaded, lengths, random_fields))
    # Equal labels prove little if the attributes differ and the inputs could not be compared.
    if (telling and not (any(states) and random_fields)) or (listed and not any(states)):
        return groups
    # The samples are too random or too alike to compare, so the caller's word decides.
    if presharded and any(states) and not source.is_split_by_torch():
        return _numbered(list(zip(groups, states, strict=True)))
    if presharded and not source.is_split_by_torch():
        warn(_UNSURE + "do not. If they do, leave out presharded=True.")
        return list(range(rounds.world_size))
    if any(states) and not any(groups) and not source.is_split_by_torch():
        if not telling:
            raise InputError(
                "The ranks' datasets have different attributes, and their samples are too random "
                "or too alike to compare. If each rank has its own part, pass presharded=True. If "
                "they are one dataset, say so by giving the loader a DistributedSampler."
            )
        warn(_UNSURE + "do. If each rank has its own part, pass presharded=True.")
    return groups


def _compared(datasets: list[tuple[int | None, int, bool]]) -> tuple[list[int], list[int], bool]:
    lengths, states, listed = zip(*datasets, strict=True)
    return _numbered(lengths), _numbered(states), all(listed)


def _numbered(values: Any) -> list[int]:
    """0 for each value that equals the first, 1 for the next different one, and so on."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _stable(fields: Fields, random_fields: set[Any]) -> frozenset[tuple[str, int | None]]:
    return frozenset(item for item in fields.items() if item[0] not in random_fields)


def _first_difference(loaded: list[list[Fields]], random_fields: set[Any]) -> int | None:
    for at, sample in enumerate(zip(*loaded, strict=False)):
        if len({_stable(fields, random_fields) for fields in sample}) > 1:
            return at
    return None


def _changing_fields(loads: list[Fields]) -> set[Any]:
    names = {name for fields in loads for name in fields}
    return {name for name in names if len({fields.get(name) for fields in loads}) > 1}


def _groups(
    loaded: list[list[Fields]], lengths: list[int], random_fields: set[Any]
) -> tuple[list[int], bool]:
    """The groups, and whether the compared fields tell one sample from another at all."""
    count = min(map(len, loaded))
    seen = [tuple(_stable(fields, random_fields) for fields in own[:count]) for own in loaded]
    groups = _numbered(list(zip(lengths, seen, strict=True)))
    return groups, len(set(seen[0])) > 1 or (count == 1 and bool(seen[0][0]))


def _first_samples(source: Indexed, keys: list[Hashable]) -> list[Fields]:
    samples: list[Fields] = []
    for fields in _samples(source, keys):
        if not samples:
            deadline = time.monotonic() + _SECONDS
        samples.append(fields)
        if time.monotonic() > deadline:
            break
    return samples


def _samples(source: Indexed, keys: list[Hashable]) -> Iterator[Fields]:
    with contextlib.suppress(Exception):  # the real loader will report it better
        if source.loader is None or not source.loader.num_workers:
            yield from (_fields_at(source.dataset, key) for key in keys)
        else:
            yield from in_workers(_fields_at, keys, source.dataset, source.loader, workers=1)


def _fields_at(dataset: Any, key: Hashable) -> Fields:
    with fixed_seed():
        return field_fingerprints(dataset[index_of(key)])
