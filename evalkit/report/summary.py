"""What a profile has to say, in words and tables, for the terminal and HTML alike."""

from collections import Counter
from functools import cached_property

from evalkit.base.text import counted, seconds, shortened, visible
from evalkit.report import waiting, waste
from evalkit.report.finding import Evidence, Finding
from evalkit.report.hotspots import location
from evalkit.report.ledger import NOT_VALIDATION, other_lanes
from evalkit.report.palette import colour
from evalkit.report.table import Bar, Cell, Page, Table
from evalkit.timing.record import UNACCOUNTED, LineTime

RULES = (
    *(waste.set_up, waste.repetition, waste.model_use, waste.slow_steps, waste.built_ins),
    *(waiting.slow_metric, waiting.data, waiting.host_syncs, waiting.oversubscription),
    *(waiting.backlog, waiting.stragglers, waiting.worker_start),
)
MOST_ROWS, MOST_PARTS, MOST_HOTSPOTS = 20, 4, 6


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
        subject = "untimed code" if top.phase == UNACCOUNTED else shortened(top.phase, 40)
        if top.parts and top.parts[0][1] > 0.8 * top.seconds:
            name = shortened(top.parts[0][0], 40)
            subject = f"waiting ({name})" if top.phase == "wait" else f"{subject} ({name})"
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
            return ", and no strategy is forecast to do much better: stay serial"
        option = "prefetch=2" if change == "prefetch" else f"strategy={change!r}"
        return f", and {option} is forecast to win {seconds(self.gains[change])}"

    def no_help(self) -> str:
        """The usual remedies that cannot win much here."""
        if self.model is None or any(it.kind == "unaccounted" for it in self.findings):
            return ""
        ledger = self.ledger
        limits = {
            "background metrics": self.model.scoring.wall,
            "prefetching": ledger.seconds["data"],
            "a faster model": ledger.seconds["predict"],
        }
        if any(lane.kind == "gpu" for lane in self.record.lanes):
            del limits["a faster model"]  # its time is the device's
        small = [f"{n}: at most {seconds(s)}" for n, s in limits.items() if not self.matters(s)]
        return f"Would not help: {'; '.join(small)}." if small else ""

    def tables(self) -> list[Table]:
        tables = [
            self._ledger_table(),
            self._lanes_table(),
            self._hotspots_table(),
            *self._listings(),
        ]
        return [table for table in tables if table.rows]

    def _ledger_table(self) -> Table:
        rows: list[list[Cell]] = []
        wall, ledger = self.record.wall or 1.0, self.ledger
        for row in ledger.rows[:MOST_ROWS]:
            time = "~" * row.sampled + seconds(row.seconds)
            steady = [f"{row.calls:,}", seconds(row.per_call)] if row.calls else ["", ""]
            warm_up = seconds(row.warm_up) if row.warm_up else ""
            bar = Bar(row.share, colour(row.phase))
            rows.append([shortened(row.phase, 40), time, f"{row.share:.0%}", bar, *steady, warm_up])
            parts = [
                part for part in row.parts if part[1] >= 0.005 * wall or row.phase == "accumulate"
            ]
            if len(parts) > MOST_PARTS + 1:
                rest = parts[MOST_PARTS:]
                parts = [*parts[:MOST_PARTS], (f"{len(rest)} more", sum(s for _, s in rest))]
            rows += [
                [f"\xa0\xa0{shortened(name, 38)}", seconds(s), f"{s / wall:.0%}", "", "", "", ""]
                for name, s in parts
            ]
        if rest_rows := ledger.rows[MOST_ROWS:]:
            left = sum(row.seconds for row in rest_rows)
            rows.append(
                [f"{len(rest_rows)} more phases", seconds(left), f"{left / wall:.0%}", *[""] * 4]
            )
        columns = ["phase", "time", "share", "", "calls", "each", "warm-up"]
        return Table("Ledger", columns, "lrrlrrr", rows)

    def _lanes_table(self) -> Table:
        rows: list[list[Cell]] = []
        for at in other_lanes(self.record):
            lane, phases = self.record.lanes[at], self.ledger.lane_seconds(at)
            waited = phases.pop("wait", 0.0)
            if phases and (
                lane.kind != "thread" or waited or sum(phases.values()) > 0.005 * self.record.wall
            ):
                most = sorted(phases.items(), key=lambda item: -item[1])[:3]
                doing = ", ".join(f"{shortened(phase, 24)} {seconds(s)}" for phase, s in most)
                busy = sum(phases.values())
                share = f"{busy / (self.record.wall or 1.0):.0%}"
                rows.append(
                    [shortened(lane.name, 40), share, seconds(waited) if waited else "", doing]
                )
        if len(rows) > MOST_ROWS:
            rows[MOST_ROWS:] = [[f"{len(rows) - MOST_ROWS} more lanes", "", "", ""]]
        return Table(
            "Other lanes, not part of that total", ["lane", "busy", "blocked", "with"], "lrrl", rows
        )

    def _hotspots_table(self) -> Table:
        spots = [it for it in self.blame.hotspots if it.phase not in NOT_VALIDATION]
        rows: list[list[Cell]] = [
            [
                "~" + seconds(spot.seconds),
                shortened(spot.phase, 24),
                location(spot.frame.file, spot.frame.line),
                shortened(spot.frame.source or spot.frame.function, 80),
                shortened(spot.below, 70),
            ]
            for spot in spots[:MOST_HOTSPOTS]
            if spot.seconds >= 0.02 * self.ledger.validation
        ]
        return Table("Hotspots", ["time", "phase", "line", "code", "spent in"], "rllcl", rows)

    def _listings(self) -> list[Table]:
        functions: dict[tuple[str, str], list[LineTime]] = {}
        for line in self.record.lines:
            functions.setdefault((line.file, line.function), []).append(line)
        tables = []
        for (file, function), lines in functions.items():
            total = sum(line.seconds for line in lines)
            indent = len(lines[0].source) - len(lines[0].source.lstrip())
            rows: list[list[Cell]] = [
                [
                    str(line.line),
                    *([f"{line.hits:,}", seconds(line.seconds)] if line.hits else ["", ""]),
                    shortened(line.source[indent:].expandtabs(4), 120),
                ]
                for line in lines
            ]
            title = f"{visible(function)} at {location(file, lines[0].line)}"
            title += f", {seconds(total)} while traced" if total else ", which never ran"
            heat = [line.seconds / total if total else 0.0 for line in lines]
            tables.append(Table(title, ["line", "hits", "time", ""], "rrrc", rows, heat))
        return tables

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
            notes.append("~ is estimated from a stack sample every 10 ms.")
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
        return Page(self.verdict, self.tables(), advice, self.no_help(), self.footnotes())
