"""What `faster` did, in words and tables."""

from evalkit.base.text import counted, duration, shortened, visible
from evalkit.report.table import Cell, Table
from evalkit.timing.record import Applied, Faster

_STATUSES = ("kept", "dropped", "left alone")
_MOST_ROWS = 20


def in_order(done: Faster) -> list[Applied]:
    return sorted(done.changes, key=lambda it: (_STATUSES.index(it.status), -it.seconds))


def verdict_of(done: Faster) -> str:
    used = [it for it in in_order(done) if it.status == "kept" and it.calls]
    if not (done.seconds or used):
        return "faster() saw no validation, which is a model's calls under no_grad."
    if not used:
        return f"faster() made no change, and its checks took {duration(done.cost)}."
    names = visible(", ".join(dict.fromkeys(it.change for it in used)))
    moves = (
        " The lower precision moves the scores."
        if any(it.kind == "precision" for it in used)
        else ""
    )
    if done.saved <= 0:
        return f"faster() used {names}. Its checks took {duration(done.cost)}.{moves}"
    return (
        f"faster() saved about {duration(done.saved)} with {names}, after {duration(done.cost)} "
        f"for its checks. The model calls and the loading took {duration(done.seconds)}.{moves}"
    )


def tables(done: Faster) -> list[Table]:
    changes = in_order(done)
    kept: list[list[Cell]] = [
        [
            *_names(it),
            duration(it.seconds) if it.seconds else "",
            f"{it.calls:,}",
            _checks(it),
            visible(it.note),
        ]
        for it in changes
        if it.status == "kept"
    ]
    others: list[list[Cell]] = [
        [*_names(it), it.status, visible(it.note)] for it in changes if it.status != "kept"
    ]
    columns = ["", "of", "saved", "uses", "checked", "to make it permanent"]
    found = [
        Table("Changes", columns, "llrrll", kept[:_MOST_ROWS]),
        Table("Not used", ["", "of", "", "why"], "llll", others[:_MOST_ROWS]),
    ]
    return [it for it in found if it.rows]


def _names(change: Applied) -> list[str]:
    return [shortened(change.change, 40), shortened(change.target, 40)]


def _checks(change: Applied) -> str:
    if not change.checks:
        return "it changes no value" if change.kind == "keep_memory" else "as the settings ask"
    outcome = f"within {change.difference:.0e}" if change.difference else "equal"
    return f"{counted(change.checks, 'time')} both ways: {outcome}"
