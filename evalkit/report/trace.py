"""The Chrome trace format, which Perfetto opens."""

from typing import Any

import msgspec

from evalkit.report.redaction import redacted
from evalkit.timing.record import Record


def encode(record: Record) -> bytes:
    record = redacted(record)
    rows = record.spans.rows
    sampled = len(record.lanes)  # estimates overlap exact spans, so they get a track of their own
    names = [lane.name for lane in record.lanes]
    if any(label.source == "sampled" for label in record.labels):
        names.append("caller (sampled)")
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": at + 1, "name": "thread_name", "args": {"name": name}}
        for at, name in enumerate(names)
    ]
    events += [
        {
            "ph": "C",
            "pid": 1,
            "name": f"{feed.name} queue",
            "ts": at * 1e6,
            "args": {"items": depth},
        }
        for feed in record.feeds
        for at, depth in feed.depth
    ]
    parts = [msgspec.json.encode(events)[1:-1]]
    earliest, estimated_until = int(rows["start"].min(initial=0)), 0
    for first in range(0, len(rows), 50_000):  # a million dicts at once would take a gigabyte
        events = []
        for lane, code, _, start, end, _ in rows[first : first + 50_000].tolist():
            label = record.labels[code]
            if label.source == "sampled":
                lane, start, estimated_until = sampled, min(max(start, estimated_until), end), end
            events.append(
                {
                    "ph": "X",
                    "pid": 1,
                    "tid": lane + 1,
                    "cat": label.phase,
                    "name": f"{label.phase}: {label.name}" if label.name else label.phase,
                    "ts": (start - earliest) / 1e3,
                    "dur": (end - start) / 1e3,
                }
            )
        parts.append(msgspec.json.encode(events)[1:-1])
    return b'{"displayTimeUnit":"ms","traceEvents":[' + b",".join(parts) + b"]}\n"
