"""A profile as a file, with its conclusions on top for programs that do not import evalkit."""

import dataclasses

from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.finding import Finding
from evalkit.diagnosis.ranking import findings_of
from evalkit.diagnosis.verdict import verdict_of
from evalkit.timing import storage
from evalkit.timing.record import Record

_FIELDS = [field.name for field in dataclasses.fields(Finding) if not field.name.startswith("_")]


def encoded(record: Record, room: float = 1.0) -> bytes:
    run = Analysis(record)
    findings = findings_of(run)
    return storage.encoded_within(
        record,
        room,
        verdict=verdict_of(run, findings),
        findings=[{name: getattr(it, name) for name in _FIELDS} for it in findings],
    )
