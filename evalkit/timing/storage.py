"""A `Record` as versioned JSON."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from evalkit.base.errors import InputError
from evalkit.base.files import StrPath, read_text
from evalkit.timing.record import CALLER, Batches, Record, Spans, Total

T = TypeVar("T")

MAX_BYTES = 256 << 20


class _Envelope(msgspec.Struct):
    format: str
    version: int
    run: msgspec.Raw = msgspec.Raw(b"null")


class Format(NamedTuple):
    """One kind of file. All kinds have the same envelope, limit and refusals."""

    kind: str
    version: int
    saved_by: str

    def encode(self, run: Any, **conclusions: Any) -> bytes:
        """`conclusions` are for other programs. Loading ignores them."""
        head = {"format": f"evalkit-{self.kind}", "version": self.version}
        return msgspec.json.encode({**head, **conclusions, "run": run}, enc_hook=_plain) + b"\n"

    def load(self, path: StrPath, decode: Callable[[msgspec.Raw], T]) -> T:
        text = read_text(path, MAX_BYTES)
        try:
            return self.decode(text, decode)
        except _Refused as refused:
            raise InputError(f"{path} {refused}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path} is cut short, damaged or not an evalkit {self.kind} ({error}). "
                f"Save it again with {self.saved_by}."
            ) from None

    def decode(self, text: str | msgspec.Raw, decode: Callable[[msgspec.Raw], T]) -> T:
        envelope = msgspec.json.decode(text, type=_Envelope, strict=False)
        kind = envelope.format.removeprefix("evalkit-")
        if envelope.format in ("evalkit-profile", "evalkit-result") and kind != self.kind:
            raise _Refused(f"is a {kind}. Open it with evalkit.{kind.title()}.load().")
        if envelope.format != f"evalkit-{self.kind}" or envelope.version < 1:
            raise ValueError("it is in another format")
        if envelope.version > self.version:
            raise _Refused(
                f"has the newer {kind} format {envelope.version}, and this evalkit reads up to "
                f"{self.version}. Upgrade evalkit to open it."
            )
        return decode(envelope.run)


class _Refused(Exception):
    pass


FORMAT = Format("profile", 1, "profile.save() or --json")


def encoded_within(record: Record, limit: int, **conclusions: Any) -> bytes:
    """What is written can always be loaded: too many spans are folded into totals."""
    while len(data := FORMAT.encode(record, **conclusions)) > limit and len(record.spans.rows) > 1:
        record = _with_half_the_spans(record)
    return data


def _with_half_the_spans(record: Record) -> Record:
    rows = record.spans.rows
    short, long = np.array_split(rows[np.argsort(rows["end"] - rows["start"])], 2)
    keys, groups = np.unique(short[["lane", "label"]], return_inverse=True)
    sums = zip(keys.tolist(), np.bincount(groups), np.bincount(groups, short["own"]), strict=True)
    totals = [Total(lane, label, int(count), float(ns) / 1e9) for (lane, label), count, ns in sums]
    batches = record.batches and Batches(record.batches.rows[: len(long)])
    folded = (*record.folded, *totals)
    return msgspec.structs.replace(record, spans=Spans(long), folded=folded, batches=batches)


def load(path: StrPath) -> Record:
    return FORMAT.load(path, _record)


def decode(data: msgspec.Raw) -> Record:
    """A profile inside another file."""
    return FORMAT.decode(data, _record)


def _record(run: msgspec.Raw) -> Record:
    record = msgspec.json.decode(run, type=Record, dec_hook=_table, strict=False)
    _check(record)
    return record


def _plain(value: Spans | Batches | np.generic) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return {name: value.rows[name].tolist() for name in value.DTYPE.names or ()}


def _table(kind: Any, columns: Any) -> Any:
    columns, what = (
        msgspec.convert(columns, dict[str, list[int]], strict=False),
        kind.__name__.lower(),
    )
    if set(columns) != set(kind.DTYPE.names) or len(set(map(len, columns.values()))) != 1:
        raise ValueError(f"the columns of the {what} do not match")
    rows = np.empty(len(columns["start"]), kind.DTYPE)
    for name, values in columns.items():
        limit = min(np.iinfo(kind.DTYPE[name]).max, 2**60)
        if values and not -limit <= min(values) <= max(values) <= limit:
            raise ValueError(f"the {name} of the {what} is out of range")
        rows[name] = values
    return kind(rows)


def _check(record: Record) -> None:
    """What the types cannot say: references resolve, and the ledger can add up."""
    rows = record.spans.rows
    growth = record.memory.growth if record.memory else ()
    stacked: tuple[Any, ...] = (
        *record.samples,
        *record.model_calls,
        *record.repeats,
        *record.passes,
        *growth,
    )
    labelled: tuple[Any, ...] = (*record.folded, *record.loads)
    references = {
        "lane": (
            [CALLER, *np.unique(rows["lane"]), *(t.lane for t in record.folded)],
            record.lanes,
        ),
        "label": (
            [*np.unique(rows["label"]), *(it.label for it in labelled)],
            record.labels,
        ),
        "frame": ([index for item in stacked for index in item.stack], record.frames),
        "worker's frame": (
            [i for it in record.worker_samples for i in it.stack],
            record.worker_frames,
        ),
    }
    for kind, (indices, table) in references.items():
        if any(not 0 <= index < len(table) for index in indices):
            raise ValueError(f"it refers to a {kind} that is not there")
    if (rows["end"] < rows["start"]).any() or (rows["own"] < 0).any() or (rows["depth"] < 0).any():
        raise ValueError("a span ends before it starts")
    timed = rows["own"][rows["lane"] == CALLER].sum(dtype=float) / 1e9
    if timed + sum(t.seconds for t in record.folded if t.lane == CALLER) > record.wall + 1e-6:
        raise ValueError("its phases take longer than its wall time")
