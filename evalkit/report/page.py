"""The stand-alone report: one file, with its charts' scripts and data inside."""

import base64
import hashlib
import time
from collections.abc import Sequence
from importlib import resources

import numpy as np

from evalkit.base.text import counted, megabytes, seconds, shortened, visible
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import place_of
from evalkit.diagnosis.places import Place
from evalkit.diagnosis.ranking import findings_of
from evalkit.report import charts, faster, html
from evalkit.report.overview import action_of, machine_in_words, page_with
from evalkit.report.per_batch import PerBatch, per_batch
from evalkit.report.pictures.funnels import Funnels
from evalkit.report.places import Places, Stretch
from evalkit.report.redaction import redacted
from evalkit.report.table import Cell, Page, Table, scores_page
from evalkit.timing.record import Record

_SCRIPTS = ("common.js", "timeline.js", "batches.js", "flame.js", "start.js", "sort.js")
_LAST_DATE = 2**35  # seconds since the epoch that every platform can show


def report(record: Record, first: dict[str, Page] | None = None) -> str:
    """A profile's page. A result has some sections `first`, by their ids."""
    run = Analysis(record := redacted(record))
    findings, batches = findings_of(run), per_batch(run.ledger)
    timeline = charts.timeline(record, batches)
    data = {
        "timeline": timeline,
        "batches": charts.batches(batches),
        "flame": charts.flame(run.ledger),
    }
    places, drawn = Places(record, batches), {it["index"] for it in timeline["lanes"]}

    def stretch_of(place: Place | None) -> Stretch | None:
        found = places.stretch_of(place) if place else None
        return found if found and found.lane in (None, *drawn) else None

    return _rendered(
        "report.html",
        _SCRIPTS,
        title="evalkit result" if first else "evalkit profile",
        facts=_facts(record),
        first=first or {},
        page=page_with(run, findings),
        scores=None if first else _scores(record),
        changes=faster.tables(record.faster) if record.faster else [],
        findings=[(it, action_of(it), place_of(it)) for it in findings],
        stretch_of=stretch_of,
        slowest=_slowest(batches),
        data=data,
        seconds=seconds,
        **html.pictures(html.timelines_of(record)),
    )


def plain(kind: str, page: Page, sections: dict[str, Page], funnels: Funnels | None = None) -> str:
    """A page without a profile."""
    values = {"page": page, "sections": sections, "funnels": funnels}
    return _rendered("plain.html", ["sort.js"], title=f"evalkit {kind}", **values)


def _rendered(template: str, scripts: Sequence[str], **values: object) -> str:
    folder = resources.files("evalkit.report") / "templates"
    script = "\n".join((folder / name).read_text("utf-8") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return html.templates().get_template(template).render(values, script=script, script_hash=digest)


def _facts(record: Record) -> dict[str, str]:
    machine = record.machine
    versions = {"torch": machine.torch, "Python": machine.python}
    software = "".join(f", {name} {version}" for name, version in versions.items() if version)
    facts = {
        "command": record.command,
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(record.started, _LAST_DATE))),
        "commit": record.commit,
        "machine": machine_in_words(machine) + software,
    }
    return {name: visible(value) for name, value in facts.items() if value}


def _scores(record: Record) -> Page | None:
    rows: list[list[Cell]] = [[shortened(k, 60), f"{v:.4g}"] for k, v in record.scores.items()]
    return scores_page(["", "score"], rows) if rows else None


def _slowest(batches: PerBatch) -> Page | None:
    if not (slowest := batches.slowest(charts.SLOWEST)):
        return None
    several_passes = batches.rows["validation"].any()

    def name(at: int) -> str:
        of_pass = f" of {batches.pass_in_words(batches.rows['validation'][at])}"
        return f"batch {batches.numbers[at]:,}{of_pass if several_passes else ''}"

    rows: list[list[Cell]] = [
        [
            name(at),
            seconds(batches.seconds[at]),
            shortened(max(batches.phases, key=lambda it: batches.phases[it][at], default=""), 40),
            f"{samples:,}" if (samples := batches.rows["samples"][at]) else "",
            megabytes(memory) if (memory := batches.rows["memory"][at]) else "",
        ]
        for at in slowest
    ]
    verdict = (
        f"Of {counted(len(batches.rows), 'batch', 'batches')}, the slowest is {name(slowest[0])}, "
        f"at {seconds(batches.seconds.max())}. The median is "
        f"{seconds(float(np.median(batches.seconds)))}."
    )
    later = np.flatnonzero(batches.numbers)
    if not batches.numbers[slowest[0]] and len(later):
        at = later[batches.seconds[later].argmax()]
        verdict += (
            " A first batch includes any warm-up, such as the wait for new workers. "
            f"Of the others, the slowest is {name(at)}, at {seconds(batches.seconds[at])}."
        )
    columns = ["slowest", "time", "mostly", "samples", "memory"]
    places = [Place(batch=at) for at in slowest]
    return Page(verdict, [Table("", columns, "lrlrr", rows, places=places)])
