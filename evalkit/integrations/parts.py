"""`subset`, `seed`, `intervals`, `ids` and `groups`, in a loop that a framework runs."""

import dataclasses
from typing import Any

from evalkit.base.errors import InputError
from evalkit.changes.settings import Settings
from evalkit.data.loaders import length_of
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.evaluation.part import Part, unwrapped
from evalkit.evaluation.parts.drawing import Draw, Wanted, drawn
from evalkit.evaluation.parts.tally import Tally
from evalkit.evaluation.parts.wrappers import Wrapped
from evalkit.evaluation.result import Result, result_of
from evalkit.pool.core import Pool
from evalkit.pool.peeking import Snapshot
from evalkit.report.profile import Profile


class Feeder:
    """Feeds one loader's batches to a pool, whose metrics must be `scored(metrics, wanted)`."""

    def __init__(self, wanted: Wanted, on_ranks: bool) -> None:
        self._wanted, self._on_ranks = wanted, on_ranks
        self._draw = Draw(None)
        self._tally: Tally | None = None
        self._final = Snapshot()

    def drawn(self, loader: Any, presharded: bool = False) -> Any:
        """What the framework should iterate. It is the same part each time."""
        ranks = {"distributed": self._on_ranks, "presharded": presharded}
        self._draw = drawn(loader, loader, Settings(), self._wanted, None, **ranks)
        return self._draw.batches

    def begin(self) -> None:
        if self._wanted.watches_samples:
            rounds = Rounds(Mailbox.next("tally")) if self._on_ranks else None
            # A framework shares the samples among ranks in its own way, which hides their places.
            draw = Draw(None, self._draw.unit) if self._on_ranks else self._draw
            self._tally = Tally(self._wanted, draw, rounds)

    def skip(self, pool: Pool) -> None:
        pool.skip()
        if self._tally is not None:
            self._tally.places.take(0)

    def update(
        self, pool: Pool, batch: Any, args: tuple[Any, ...], samples: int | None = None
    ) -> None:
        if self._tally is None:
            pool.update(args, {}, samples, None)
            return
        output, target = (*args, None)[:2]
        entry = self._tally.entry(batch, output, target, samples)
        samples = entry.samples(output, target) if samples is None else samples
        self._tally.entries[pool.update((*args, entry.for_wrappers), {}, samples, None)] = entry

    def scores(self, pool: Pool, allow_empty: bool = True) -> Snapshot:
        self._final, self._metrics = pool.compute(allow_empty=allow_empty), pool.metrics
        if self._tally is not None:
            self._tally.finish()
        return dataclasses.replace(self._final, metrics=unwrapped(self._final.metrics, {}))

    def result(self, profile: Profile | None) -> Result:
        """Of the last `scores`. Without its profile, it only serves for `interval_ends`."""
        plain = result_of(self._final, profile or Profile(), self._metrics, Settings())
        entries = self._tally.entries if self._tally else {}
        part = Part(self._wanted, self._draw, is_timed=profile is not None)
        is_cut = plain.batches < (length_of(self._draw.batches) or 0)  # as by the framework's limit
        found = part.result(plain, entries, interrupted=False)
        return dataclasses.replace(found, complete=False) if is_cut else found


def scored(metrics: Any, wanted: Wanted) -> Any:
    return Wrapped(metrics, wanted.needs_intervals) if wanted.watches_samples else metrics


def refuse_other_samples(before: str, now: Wanted, how: str) -> None:
    """When a run is resumed, and its framework keeps the best score."""
    if before != now.samples:
        raise InputError(
            f"The best score so far is of {before or 'all the data'}, and new scores would be of "
            f"{now.samples or 'all the data'}, so they cannot be compared. Resume with the same "
            f"subset and seed, or {how}."
        )
