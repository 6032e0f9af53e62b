"""The parts of a report that need no browser."""

import json

import msgspec
import numpy as np
import pytest
import torch
import work
from torch.utils.data import DataLoader

import evalkit
from evalkit.report.pictures.palette import colour
from evalkit.report.pictures.timeline import timeline
from evalkit.report.profile import record_of
from evalkit.timing.record import BATCH, SPAN, Batches, Label, Lane, Machine, Record, Spans

HOSTILE = "</script><img src=x onerror=alert(1)><!--"


def slow_for(index):
    work.takes(0.25 if index == 7 else 0.01)


def hostile_run():
    model = torch.nn.Linear(4, 4).eval()
    with evalkit.profiling() as profile:
        work.takes(0.8)
        for index, batch in enumerate(DataLoader(torch.zeros(38, 4), 2)):
            model(batch)
            with evalkit.timed.phase(HOSTILE):
                slow_for(index)
    record = record_of(profile)
    return evalkit.Profile(msgspec.structs.replace(record, command=HOSTILE, scores={HOSTILE: 0.5}))


@pytest.fixture
def profile(sampled_clock):
    return hostile_run()


def long_run(batches, slowest):
    """Three phases of about 100 us for each batch. One batch has 50 ms more of `data`."""
    lengths = np.random.default_rng(0).integers(90_000, 110_000, 3 * batches)
    lengths[3 * slowest] += 50_000_000
    spans, rows = np.zeros(3 * batches, SPAN), np.zeros(batches, BATCH)
    spans["label"], spans["own"], spans["end"] = [0, 1, 2] * batches, lengths, lengths.cumsum()
    spans["start"] = spans["end"] - lengths
    rows["start"], rows["end"] = spans["start"][::3], spans["end"][2::3]
    rows["samples"], rows["memory"] = 8, 10**9 + 100 * np.arange(batches)
    record = Record(
        wall=spans["end"][-1] / 1e9,
        started=0,
        machine=Machine("cpu", 2, 2),
        lanes=(Lane("caller", "caller"),),
        labels=(Label("data"), Label("predict"), Label("accumulate")),
        spans=Spans(spans),
        batches=Batches(rows),
    )
    return evalkit.Profile(record)


def test_the_json_has_the_verdict_and_the_findings(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text())
    assert saved["verdict"] == profile.verdict and saved["findings"]
    assert [(it["kind"], it["seconds"], it["fix"], it["line"]) for it in saved["findings"]] == [
        (it.kind, it.seconds, it.fix, it.line) for it in profile.findings
    ]


def test_time_between_samples_is_not_drawn_as_untimed():
    """Samples of `accumulate` cover half of the first 100 ms, and none of the next 200."""
    spans = np.zeros(10, SPAN)
    spans["start"], spans["own"] = np.arange(10) * 10**7, 10**7
    spans["end"] = spans["start"] + 5 * 10**6
    labels = (Label("accumulate", source="sampled"),)
    record = record_of(long_run(1, slowest=0))
    record = msgspec.structs.replace(record, wall=0.3, spans=Spans(spans), labels=labels)
    sampled, untimed = timeline(record).strips[0].boxes
    assert (sampled.start, untimed.start) == pytest.approx((0, 0.115), abs=0.001)
    assert untimed.colour == colour("unaccounted")


def test_a_notebook_enlarges_a_short_loop(profile):
    assert "The validation loop, enlarged" in profile._repr_html_()
    assert "enlarged" not in long_run(10, slowest=3)._repr_html_()
