"""Runs the turns that the standings ask for, in this process or on ranks of its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evalkit.base.random_state import RandomState
from evalkit.base.text import shortened
from evalkit.changes.eval_mode import autocasting, current_autocasts
from evalkit.changes.settings import Settings
from evalkit.data.plans import spread
from evalkit.data.rebuilding import follows_its_plan
from evalkit.distributed.launcher import Devices, resolve_devices, run_ranks
from evalkit.distributed.rank import Rank, tell_launcher
from evalkit.evaluation.choosing.candidates import Candidates
from evalkit.evaluation.choosing.outcome import Outcome
from evalkit.evaluation.choosing.scoring import Monitor, Scoring
from evalkit.evaluation.choosing.stages import Stages
from evalkit.evaluation.loop import Evaluation
from evalkit.evaluation.parts.drawing import population
from evalkit.pool.metric_set import MetricSet

_MOST_TRIALS = 3
_WORTH_TRYING = 0.8  # of the work of scoring each in full

Show = Callable[[int, str], None]


def _tell_bar(show: Show, before: int, note: str, batches: int, running_scores: str) -> None:
    show(before + batches, note)


@contextlib.contextmanager
def _naming(candidate: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"best_of() was scoring the candidate {candidate!r}.")
        raise


@dataclass
class Contest:
    field: Candidates
    plain: Evaluation
    given: Any  # the loader
    monitor: Monitor
    outcome: Outcome

    def run(self, show: Show | None, tell: Callable[[Any], None] | None = None) -> None:
        outcome, scoring, done = self.outcome, self._scoring(), 0
        standings = outcome.standings()
        for name, is_whole in standings.turns():
            entrant, model = outcome.entrants[name], self.field.model(name)
            outcome.remarks |= self.field.remarks
            stage = "all the data" if is_whole else f"round {len(entrant.form.rounds) + 1}"
            note = f"{stage}, {standings.left} left: {shortened(name, 30)}"
            before = entrant.batches
            report = functools.partial(_tell_bar, show, done, note) if show else None
            with _naming(name):
                (scoring.whole if is_whole else scoring.round)(entrant, model, report)
            done += entrant.batches - before
            if tell is not None:
                tell(name)

    def _scoring(self) -> Scoring:
        """Samples are drawn one by one, unless the score depends on the batch that each is in."""
        for own_batches in (False, True):
            stages = self._stages(own_batches)
            scoring = Scoring(self.plain, self.given, self.outcome.wanted, self.monitor, stages)
            self.outcome.begin(stages)
            if stages is None or stages.whole.unit == "batches":
                break
            for name in spread(list(self.field.sources), _MOST_TRIALS):
                with _naming(name):
                    trial = scoring.try_out(self.field.model(name))
                self.outcome.add_work(trial.plan)
                if trial.is_telling:
                    break
            if not trial.needs_own_batches:
                break
        return scoring

    def _stages(self, own_batches: bool) -> Stages | None:
        """None where every candidate has to be scored on all of the data."""
        plain, wanted = self.plain, self.outcome.wanted
        if len(self.field.sources) == 1:
            return None
        source, settings = (
            (plain.batches, Settings()) if own_batches else (self.given, plain.settings)
        )
        whole = population(source, settings, plain.distributed, False, own_batches)
        if whole is None or not follows_its_plan(whole.source.loader):
            why = "this source can only be read from its start. Use a dataset with __getitem__"
        elif not MetricSet.of(plain.metrics).can_be_copied():
            why = "the metrics cannot be copied"
        elif not whole.items:
            return None  # scoring it says that it is empty
        else:
            stages = Stages(whole, plain.batches, settings, wanted.seed, wanted.groups)
            count = len(self.field.sources)
            at_best = ((count + 2) * stages.shares[0] + 1) / count  # with the trial and the winner
            return stages if at_best < _WORTH_TRYING else None
        self.outcome.remarks[f"Every candidate is scored on all of the data, as {why}."] = None
        return None

    def run_on_ranks(self, devices: Devices, show: Show | None) -> None:
        """They start once. Rank 0 tells this process all that a ranking is made from."""
        random_state, autocasts, is_shown = RandomState.current(), current_autocasts(), bool(show)

        def on_rank(rank: Rank) -> None:
            self.field.to(rank.device)
            self.plain = dataclasses.replace(self.plain, device=rank.device)
            with autocasting(autocasts):
                if rank.index:
                    return self.run(None)
                random_state.restore()
                shown = (lambda *news: tell_launcher(("bar", news))) if is_shown else None
                return self.run(
                    shown, lambda name: tell_launcher(("news", self.outcome.news(name)))
                )

        def receive(message: Any) -> None:
            kind, news = message
            if kind == "news":
                self.outcome.take(news)
            elif show is not None:
                show(*news)

        run_ranks(on_rank, "A candidate, the loader or a metric", resolve_devices(devices), receive)
