"""The search for a batch size and an order.

Neighbouring sizes differ by less than the noise, though far ones do not. So a sweep takes a quick
look at each size, and only the best of them must beat the best trial so far.
"""

import contextlib

import psutil

from evalkit.base.text import megabytes
from evalkit.data.rebuilding import batch_size_of
from evalkit.trials.tuning.contest import RUNS_TO_WIN, Contest
from evalkit.trials.tuning.failures import LongestSamplesFailed, Rejected
from evalkit.trials.tuning.trials import Changes, OutOfTime, Trial

TINY = 0.002  # seconds for a batch
_CLEARLY = 1.2  # times as slow, or as fast, in one look


class Batching:
    def __init__(self, contest: Contest, sizes: list[int] | None, may_sort: bool) -> None:
        """With `sizes=None` it finds its own. An empty list keeps the size."""
        self._contest, self._sizes, self._may_sort = contest, sizes, may_sort
        self._runner, self._samples = contest.runner, contest.runner.samples
        self._memory_at_start = psutil.Process().memory_info().rss

    def size_of(self, trial: Trial) -> int:
        return trial.changes.get("batch_size") or self._samples.batch_size

    def seconds_per_batch(self, trial: Trial) -> float:
        samples = self._samples.total or self._samples.count
        return self._runner.whole(trial) * self.size_of(trial) / samples

    def run(self) -> None:
        if not self._samples.can_rebatch:
            return
        if self._sizes is None:
            self._sweep()
            return
        self._sort()
        for size in self._sizes:
            if self._has_room_for(size, self._contest.best):
                self._contest.attempt(self._changes(size, self._contest.best), self._try_in_full)
        self._sort()  # it may pay at the new size

    @property
    def _can_sort(self) -> bool:
        is_refused = "sort_by" in self._contest.refused
        return self._may_sort and self._samples.length is not None and not is_refused

    def _sort(self) -> None:
        if self._can_sort and self.size_of(self._contest.best) > 1:
            self._contest.attempt({"sort_by": self._samples.length}, self._try_in_full)

    def _changes(self, size: int, like: Trial) -> Changes:
        """Another size, in the order of `like`. They go on top of the best trial's changes."""
        sort_by = like.changes.get("sort_by") if size > 1 else None
        same = size == batch_size_of(self._samples.loader)
        return {"sort_by": sort_by, "batch_size": None if same else size}

    def _sweep(self) -> None:
        contest, seen = self._contest, [self._contest.best]
        try:
            with contextlib.suppress(OutOfTime):  # the looks have left time for the choice
                self._look_around(seen)
            contest.choose(seen, self._try_in_full)
        except (OutOfTime, KeyboardInterrupt):
            needs_no_test = (it for it in seen if not (self._may_not_fit(it) or self._is_large(it)))
            lead = self._lead([contest.best, *needs_no_test])
            if self._runner.whole(lead) * _CLEARLY < self._runner.whole(contest.best):
                contest.settle_for(lead)
            raise

    def _look_around(self, seen: list[Trial]) -> None:
        seen.append(start := self._sorted_start() or self._contest.best)
        for factor in self._directions(start):
            before = min(map(self._runner.whole, seen))
            self._climb(start, factor, seen)
            if min(map(self._runner.whole, seen)) * _CLEARLY < before:
                break
        self._in_the_other_order(self._lead(seen), seen)

    def _look_at(self, changes: Changes, seen: list[Trial]) -> Trial:
        lead = self._lead(seen)
        spare = 0.0 if lead is self._contest.best else RUNS_TO_WIN * lead.wall
        return self._contest.look_at(changes, spare)

    def _lead(self, seen: list[Trial]) -> Trial:
        return min(
            (it for it in seen if it.may_keep), key=self._contest.rank, default=self._contest.best
        )

    def _sorted_start(self) -> Trial | None:
        """Sorted, in batches small enough for the checks to see what another order does."""
        best, samples = self._contest.best, self._samples
        if not self._can_sort or "sort_by" in best.changes:
            return None
        size = max(self.size_of(best), 2)
        while size > 2 and size * 3 > samples.count:
            size //= 2
        trial = self._contest.look_at({**self._changes(size, best), "sort_by": samples.length})
        return trial if trial.may_keep else None

    def _in_the_other_order(self, lead: Trial, seen: list[Trial]) -> None:
        """Sorting reads each sample twice, so it has to earn its place."""
        if "sort_by" in lead.changes and "sort_by" not in self._contest.best.changes:
            changes = {**self._changes(self.size_of(lead), lead), "sort_by": None}
            if (trial := self._look_at(changes, seen)).may_keep:
                seen.append(trial)

    def _directions(self, start: Trial) -> tuple[float, float]:
        # A CPU is at its best while a batch fits its caches, and a GPU while it is full.
        upwards = self.seconds_per_batch(start) < 0.02 or not self._runner.is_on_cpu
        was_made_smaller = self.size_of(start) < self.size_of(self._contest.best)
        return (2.0, 0.5) if upwards or was_made_smaller else (0.5, 2.0)

    def _climb(self, last: Trial, factor: float, seen: list[Trial]) -> None:
        """Go on until three sizes in a row are no better, or one is clearly worse."""
        most, whole = self._samples.most, self._runner.whole
        start, least, misses = last, whole(last), 0
        while misses < 3:
            previous = self.size_of(last)
            leaps = factor > 1 and self.seconds_per_batch(last) < TINY
            size = min(max(int(previous * factor ** (1 + leaps)), 1), max(most, previous))
            if size == previous or not self._has_room_for(size, last):
                return
            last = self._look_at(self._changes(size, start), seen)
            if not last.may_keep:
                return
            seen.append(last)
            if whole(last) > _CLEARLY * least:
                return
            least, misses = (whole(last), 0) if whole(last) < least else (least, misses + 1)

    def _has_room_for(self, size: int, known: Trial) -> bool:
        """The system may kill a process that is short of memory, where a GPU raises an error."""
        if "batch_size" in self._contest.refused:
            return False
        needed = (known.memory - self._memory_at_start) * (size / self.size_of(known) - 1)
        if self._runner.is_on_cpu and needed > psutil.virtual_memory().available / 2:
            note = f"It was not tried, as it may need {megabytes(needed)} more."
            self._contest.trials.append(Trial({**known.changes, "batch_size": size}, note=note))
            return False
        return True

    def _may_not_fit(self, trial: Trial) -> bool:
        """Whether its largest batch may be larger than the baseline's."""
        samples, size = self._samples, trial.changes.get("batch_size", 0)
        is_larger = size > samples.batch_size or not batch_size_of(samples.loader)
        return samples.length is not None and is_larger

    def _is_large(self, trial: Trial) -> bool:
        """Whether the drawn samples make too few of its batches for the checks to mean much."""
        return not self._samples.is_all and 2 * self.size_of(trial) > self._samples.count

    def _try_in_full(self, trial: Trial) -> None:
        """Its largest batch has to fit, and to score as the same samples do in smaller batches."""
        if not (self._may_not_fit(trial) or self._is_large(trial)):
            return
        size = self.size_of(trial)
        plan, whole = [self._samples.hardest(size)], Trial({**trial.changes, "batch_size": size})
        try:
            self._runner.score(whole, plan)
        except Exception as error:
            if self._samples.length is None:
                raise
            raise LongestSamplesFailed from error
        if self._is_large(trial) and size > 1:
            split = Trial({**trial.changes, "batch_size": min(size - 1, (2 * size + 2) // 3)})
            self._runner.score(split, plan)
            is_same, note = self._contest.check(whole, {"batch_size": size}, split)
            if not is_same:
                self._contest.refused.add("sort_by")  # which also regroups the samples
                raise Rejected(note)
        if self._may_not_fit(trial) and not self._samples.knows_all_lengths:
            trial.note = "There was no time to find the very longest samples. It may not fit."
