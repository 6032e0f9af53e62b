"""What a profile has to say, in words, for the terminal and HTML alike."""

from collections import Counter
from functools import cached_property

from evalkit.base.text import counted, seconds, shortened, visible
from evalkit.report import breakdown, built_ins, crowding, waiting, waste
from evalkit.report.finding import Evidence, Finding
from evalkit.report.hotspots import location
from evalkit.report.ledger import NOT_VALIDATION
from evalkit.report.table import Page
from evalkit.timing.record import SAMPLE_SECONDS, UNACCOUNTED

RULES = (
    *(waste.set_up, waste.repetition, waste.model_use, waste.slow_steps, waste.copying),
    *(built_ins.suggestions, waiting.slow_metric, waiting.data, waiting.host_syncs),
    *(waiting.backlog, waiting.stragglers, waiting.worker_start),
    *(crowding.oversubscription, crowding.busy_machine),
)
_IN_WORDS = {UNACCOUNTED: "untimed code", "wait": "waiting"}


class Summary(Evidence):
    @cached_property
    def findings(self) -> list[Finding]:
        return sorted((it for rule in RULES for it in rule(self)), key=lambda it: -it.seconds)

    @cached_property
    def verdict(self) -> str:
        if on_ranks := self._ranks_verdict():
            return on_ranks
        ledger, total = self.ledger, self.ledger.validation
        rows = [row for row in ledger.rows if row.phase not in NOT_VALIDATION]
        top, share = rows[0], rows[0].seconds / total if total > 0 else 0.0
        subject = _IN_WORDS.get(top.phase) or shortened(top.phase, 40)
        if top.parts and top.parts[0][1] > 0.8 * top.seconds:
            name = shortened(top.parts[0][0], 40)
            subject += f" {name}" if name.startswith("(") else f" ({name})"
        hotspot = self.blame.top(top.phase)
        if hotspot is not None and hotspot.seconds > top.seconds / 2:
            subject += f" at {location(hotspot.frame.file, hotspot.frame.line)}"
        took = f"This run took {seconds(self.record.wall)}"
        if ledger.seconds.get("training"):
            took = f"Validation took {seconds(total)}, {total / self.record.wall:.0%} of this run"
        elif total < 0.9 * self.record.wall:
            took += f", {seconds(total)} without imports"
        if self.record.ended_by:
            took += f" until {visible(self.record.ended_by)} ended it"
        return f"{took}; {share:.0%} of that is {subject}{self._advice()}."

    def _ranks_verdict(self) -> str:
        """For a caller that only started ranks and waited for them."""
        ledger, lanes = self.ledger, self.record.lanes
        ranks = [at for at, lane in enumerate(lanes) if lane.kind == "rank"]
        if not ranks or ledger.loop is not None:
            return ""
        work: Counter[str] = Counter()
        for at in ranks:
            work.update(ledger.lane_seconds(at))
        del work["wait"]
        mostly = "".join(f", mostly on {shortened(p, 40)}" for p, _ in work.most_common(1))
        return (
            f"This run took {seconds(self.record.wall)}: "
            f"{seconds(ledger.time('wait', 'worker start-up'))} "
            f"to start {counted(len(ranks), 'rank')}, which then ran for "
            f"{seconds(ledger.time('wait', 'ranks'))}{mostly}."
        )

    def _advice(self) -> str:
        if not self.gains:
            return ""
        change = max((self.best_strategy(), "prefetch"), key=lambda name: self.gains[name])
        first = self.findings[0] if self.findings else None
        if first and first.kind == "setup":
            return f", and {seconds(first.seconds)} is set-up that no strategy can win back"
        if not self.matters(self.gains[change]):
            if self._much_is_unknown():
                return (
                    ", and there is no telling what would help until the untimed code has a phase"
                )
            return ", and no strategy is forecast to do much better: stay serial"
        option = "prefetch=2" if change == "prefetch" else f"strategy={change!r}"
        return f", and {option} is forecast to win {seconds(self.gains[change])}"

    def _much_is_unknown(self) -> bool:
        return any(it.kind == "unaccounted" for it in self.findings)

    def no_help(self) -> str:
        """The usual remedies that cannot win much here."""
        if self.model is None or self._much_is_unknown():
            return ""
        ledger = self.ledger
        limits = {
            "background metrics": self.model.scoring.wall,
            "prefetching": ledger.seconds["data"],
            "a faster model": ledger.seconds["predict"],
        }
        if any(lane.kind == "gpu" for lane in self.record.lanes):
            del limits["a faster model"]  # its time is the device's
        unseen = SAMPLE_SECONDS if self.record.frames else 0.0  # what the sampler could miss
        small = [
            f"{remedy}: at most {seconds(limit or unseen)}"
            for remedy, limit in limits.items()
            if not self.matters(limit)
        ]
        return f"Would not help: {'; '.join(small)}." if small else ""

    def footnotes(self) -> list[str]:
        record, stages, notes = self.record, self.ledger.stages(), []
        if self.ledger.loop:
            notes.append(
                f"Before the loop {seconds(stages['before'])}"
                + " with imports" * ("imports" in self.ledger.seconds)
                + f", in it {seconds(stages['in'])}, "
                f"after it {seconds(stages['after'])}."
            )
        if self.gains:
            times = (f"{name} {seconds(record.wall - gain)}" for name, gain in self.gains.items())
            notes.append(f"Forecast: {', '.join(times)}.")
        notes += [
            f"{shortened(feed.name, 40)}: {feed.samples / (feed.seconds or 1):,.0f} samples/s, "
            f"blocked {seconds(feed.blocked_full)} on a full queue and "
            f"{seconds(feed.blocked_empty)} on an empty one."
            for feed in record.feeds[-3:]
        ]
        if record.samples and record.frames:
            notes.append(f"~ is estimated from a stack sample every {seconds(SAMPLE_SECONDS)}.")
        if record.lines:
            notes.append("Line timing slows the traced functions, and so inflates their phases.")
        if folded := sum(total.count for total in record.folded):
            notes.append(
                f"The {folded:,} shortest spans are in the totals but not in the timeline."
            )
        machine = record.machine
        hardware = [machine.gpu, machine.cpu, counted(machine.cores, "core")]
        return [*notes, visible(", ".join(filter(None, hardware))) + "."]

    def page(self) -> Page:
        advice = [(seconds(it.seconds) if it.seconds else "", it.message) for it in self.findings]
        tables = breakdown.tables(self.ledger, self.blame)
        return Page(self.verdict, tables, advice, self.no_help(), self.footnotes())
