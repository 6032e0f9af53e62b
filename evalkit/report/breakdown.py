"""The tables of a profile: its phases, its other lanes, its hotspots and its timed lines."""

from evalkit.base.text import seconds, shortened, visible
from evalkit.diagnosis.hotspots import Blame, Hotspot, location
from evalkit.diagnosis.ledger import NOT_VALIDATION, Ledger, is_metric, other_lanes
from evalkit.diagnosis.places import Place
from evalkit.report.pictures.palette import colour
from evalkit.report.table import Bar, Cell, Table
from evalkit.timing.record import Label, LineTime, Record

MOST_ROWS, MOST_PARTS, MOST_HOTSPOTS = 20, 4, 6


def tables(ledger: Ledger, blame: Blame) -> list[Table]:
    """Those that have any rows."""
    found = [_phases(ledger), _lanes(ledger), _hotspots(ledger, blame), *_listings(ledger.record)]
    return [table for table in found if table.rows]


def _phases(ledger: Ledger) -> Table:
    rows: list[list[Cell]] = []
    places: list[Place | None] = []
    wall = ledger.record.wall or 1.0
    for row in ledger.rows[:MOST_ROWS]:
        time = ("~" if row.sampled else "") + seconds(row.seconds)
        steady = [f"{row.calls:,}", seconds(row.per_call)] if row.calls else ["", ""]
        warm_up = seconds(row.warm_up) if row.warm_up else ""
        bar = Bar(row.share, colour(row.phase))
        rows.append([shortened(row.phase, 40), time, f"{row.share:.0%}", bar, *steady, warm_up])
        parts = [
            (n, s) for n, s in row.parts if s >= 0.005 * wall or is_metric(Label(row.phase, n))
        ]
        names: list[tuple[str, ...]] = [(), *((name,) for name, _ in parts)]
        if len(parts) > MOST_PARTS + 1:
            rest = parts[MOST_PARTS:]
            names[MOST_PARTS + 1 :] = [tuple(name for name, _ in rest)]
            parts = [*parts[:MOST_PARTS], (f"{len(rest)} more", sum(s for _, s in rest))]
        places += [Place(row.phase, it) for it in names]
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
    return Table("Ledger", columns, "lrrlrrr", rows, places=places)


def _lanes(ledger: Ledger) -> Table:
    rows: list[list[Cell]] = []
    record, places = ledger.record, []
    for at in other_lanes(record):
        lane, phases = record.lanes[at], ledger.lane_seconds(at)
        waited = phases.pop("wait", 0.0)
        busy = sum(phases.values())
        if phases and (lane.kind != "thread" or waited or busy > 0.005 * record.wall):
            most = sorted(phases.items(), key=lambda item: -item[1])[:3]
            doing = ", ".join(f"{shortened(phase, 24)} {seconds(s)}" for phase, s in most)
            share, blocked = f"{busy / (record.wall or 1.0):.0%}", seconds(waited) if waited else ""
            rows.append([shortened(lane.name, 40), share, blocked, doing])
            places.append(Place(lane=at))
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS:] = [[f"{len(rows) - MOST_ROWS} more lanes", "", "", ""]]
    return Table(
        "Other lanes, which are not part of that total",
        ["lane", "busy", "blocked", "with"],
        "lrrl",
        rows,
        places=places[:MOST_ROWS],
    )


def _hotspots(ledger: Ledger, blame: Blame) -> Table:
    spots = [it for it in blame.hotspots if it.phase not in NOT_VALIDATION]
    large = [it for it in spots[:MOST_HOTSPOTS] if it.seconds >= 0.02 * ledger.validation]
    rows = [_hotspot(it, it is not spot) for spot in large for it in (spot, *spot.in_libraries)]
    every = (it for spot in large for it in (spot, *spot.in_libraries))
    places = [Place(it.phase, line=(it.frame.file, it.frame.line)) for it in every]
    columns = ["time", "phase", "line", "code", "spent in"]
    return Table("Hotspots", columns, "rllcl", rows, places=places)


def _hotspot(spot: Hotspot, is_inside: bool) -> list[Cell]:
    return [
        "~" + seconds(spot.seconds),
        "" if is_inside else shortened(spot.phase, 24),
        ("\xa0\xa0" if is_inside else "") + location(spot.frame.file, spot.frame.line),
        shortened(spot.frame.source or spot.frame.function, 80),
        "" if spot.in_libraries else shortened(spot.below, 70),
    ]


def _listings(record: Record) -> list[Table]:
    functions: dict[tuple[str, str], list[LineTime]] = {}
    for line in record.lines:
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
        places = [Place(line=(file, line.line)) if line.hits else None for line in lines]
        tables.append(Table(title, ["line", "hits", "time", ""], "rrrc", rows, heat, places=places))
    return tables
