"""Decides which rank loads which batches, so that every sample is loaded once.

    The ranks' plans                     Each rank gets
    hold the same samples                every n-th batch of the first rank's plan
    are drawn by one random sampler      the same
    hold different samples               its own batches, without samples that another rank has
    hold samples again and again         its own batches, as they are

Indices only mean the same samples on ranks that hold the same dataset, so this is done for each
group of such ranks. More than one group needs `presharded`.
"""

import itertools
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from evalkit.base.errors import InputError
from evalkit.base.text import counted
from evalkit.batches.fingerprints import fingerprint
from evalkit.data.indexed import Indexed, warn
from evalkit.data.loaders import length_of
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.same_data import group_ranks, spread_out


class Step(NamedTuple):
    entry: Any  # of a plan
    is_real: bool  # or else its samples are scored elsewhere


class Share(NamedTuple):
    """What one rank is to load."""

    plan: list[Any]
    total: int  # batches on all ranks together
    most: int  # batches on the rank that has the most
    even: bool  # the ranks were given loaders of one length
    spare: list[Any]  # a batch that this rank can load, if a framework needs a filler
    turn: int = 0  # this rank's place among those that share one plan out
    turns: int = 1
    given: Sequence[Step] = ()  # if asked for: that whole plan, or else every batch of its own


class _Offer(NamedTuple):
    population: int
    plan: list[Any]
    keys: Sequence[list[Hashable]] = ()
    subsets: int = 0
    random: bool = False  # its sampler draws other samples each time


def assign(source: Indexed, presharded: bool, with_given: bool = False) -> Share:
    """Every rank must call this. It waits for the others."""
    with Rounds(Mailbox.next("plan")) as rounds:
        plan = source.plan()
        keys = list(source.population(plan))
        population = _unordered_hash(keys) ^ fingerprint(source.subsets)
        given = length_of(source.loader) if source.loader is not None else len(plan)
        alike, even = rounds.agree((population, given), _all_equal)
        offers = None if alike else rounds.gather(_offer(source, population, plan))
        if alike:
            repeated = list(dict.fromkeys(keys)) if rounds.on_rank_zero else []
        else:
            repeated = _on_several_ranks(offers or [])
        groups = group_ranks(rounds, source, rounds.broadcast(spread_out(repeated)), presharded)
        if len(set(groups)) > 1 and not presharded:
            raise InputError(
                "The ranks hold different data, so sharing out one rank's batches would leave "
                "samples unscored. If each rank has its own part, pass presharded=True. Otherwise "
                "give every rank the same dataset, in the same order."
            )
        if alike and len(set(groups)) > 1:
            offers = rounds.gather(_Offer(population, plan))
        elif alike and rounds.on_rank_zero:
            offers = [_Offer(population, plan)] * len(groups)
        if not alike and not presharded:
            overlap = rounds.broadcast(offers and _overlap(offers))
            if overlap == "subsets":
                raise InputError(
                    "The ranks hold different Subsets, which overlap. If they come from "
                    "random_split, give it a generator with the same seed on every rank. To score "
                    "each of their samples once, pass presharded=True."
                )
            if overlap == "random" and offers:
                offers = offers[:1] * len(offers)
        share, dropped = rounds.scatter(offers and _shares(offers, groups, source, with_given))
    source.warn_of_changes()
    if presharded and alike and share.total and not any(groups) and not source.is_split_by_torch():
        warn(
            "presharded=True was passed, but every rank holds the same samples. They are shared "
            "out, so each is scored once. Leave out presharded=True to silence this."
        )
    if dropped:
        warn(
            f"The ranks' samplers repeat {counted(dropped, 'sample')}, as when they pad the data. "
            "The repeats are left out, so every sample is scored once."
        )
    return share._replace(even=even, spare=plan[:1])


def _all_equal(values: list[tuple[Any, ...]]) -> list[bool]:
    return [len(set(column)) == 1 for column in zip(*values, strict=True)]


def _offer(source: Indexed, population: int, plan: list[Any]) -> _Offer:
    subsets = fingerprint(source.subsets)
    again = _unordered_hash(list(source.population(source.plan()))) ^ subsets
    keys = [source.keys(entry) for entry in plan]
    return _Offer(population, plan, keys, subsets, random=again != population)


def _overlap(offers: list[_Offer]) -> Literal["subsets", "random", "other"]:
    """Why samples repeat. Padding repeats only samples of the ranks' last batches."""
    early = [key for offer in offers for keys in offer.keys[:-1] for key in keys]
    if len(set(early)) == len(early):
        return "other"
    if len({offer.subsets for offer in offers}) > 1:
        return "subsets"
    return "random" if all(offer.random for offer in offers) else "other"


def _unordered_hash(keys: list[Any]) -> int:
    try:
        return zlib.crc32(array("q", sorted(keys)))
    except TypeError:  # they are not all numbers
        return zlib.crc32(ascii(sorted(map(ascii, keys))).encode())


def _on_several_ranks(offers: list[_Offer]) -> list[Hashable]:
    each = (dict.fromkeys(itertools.chain.from_iterable(offer.keys)) for offer in offers)
    return [key for key, ranks in Counter(itertools.chain.from_iterable(each)).items() if ranks > 1]


def _shares(
    offers: list[_Offer], groups: list[int], source: Indexed, with_given: bool
) -> list[tuple[Share, int]]:
    members = defaultdict(list)
    for rank, group in enumerate(groups):
        members[group].append(rank)
    given: list[list[Step]] = [[] for _ in offers]
    places, dropped = [(0, 1)] * len(offers), 0
    for ranks in members.values():
        if len({offers[rank].population for rank in ranks}) == 1:
            whole = [Step(entry, True) for entry in offers[ranks[0]].plan]
            for turn, rank in enumerate(ranks):
                given[rank], places[rank] = whole, (turn, len(ranks))
        elif any(_repeats_on_purpose(offers[rank], len(ranks)) for rank in ranks):
            for rank in ranks:
                given[rank] = [Step(entry, True) for entry in offers[rank].plan]
        else:
            dropped += _keep_each_once(offers, ranks, source, given)
    plans = [
        [step.entry for step in steps[turn::turns] if step.is_real]
        for steps, (turn, turns) in zip(given, places, strict=True)
    ]
    total, most = sum(map(len, plans)), max(map(len, plans))
    return [
        (Share(plan, total, most, True, [], *place, steps if with_given else ()), dropped)
        for plan, place, steps in zip(plans, places, given, strict=True)
    ]


def _repeats_on_purpose(offer: _Offer, ranks: int) -> bool:
    """Padding comes at the end: in the last batch, or as fewer samples than there are ranks."""
    keys = list(itertools.chain.from_iterable(offer.keys))
    early = keys[: -max(ranks - 1, *map(len, offer.keys[-1:]), 1)]
    return len(set(early)) < len(early)


def _keep_each_once(
    offers: list[_Offer], ranks: list[int], source: Indexed, steps: list[list[Step]]
) -> int:
    """Fill the `steps` of `ranks`, and count the repeats that were left out."""
    seen: set[Hashable] = set()
    dropped = 0
    for step in range(max(len(offers[rank].plan) for rank in ranks)):
        for rank in (rank for rank in ranks if step < len(offers[rank].plan)):
            entry, keys, kept = offers[rank].plan[step], offers[rank].keys[step], []
            for index, key in zip(source.indices(entry), keys, strict=True):
                if key not in seen:
                    seen.add(key)
                    kept.append(index)
            steps[rank].append(Step(kept if 0 < len(kept) < len(keys) else entry, bool(kept)))
            dropped += len(keys) - len(kept)
    return dropped
