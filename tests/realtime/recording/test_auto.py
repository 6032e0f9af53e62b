"""Unedited code. A sleep here is the work being measured, and is long beside the sampler's step."""

import time

import pytest
import torch
from unit.recording.test_auto import Net, Scorer, loader

from evalkit import profiling

pytestmark = pytest.mark.usefixtures("one_thread")


def kinds(profile):
    return [finding.kind for finding in profile.findings]


def test_every_phase_is_recognised_and_the_constructing_line_is_blamed(tmp_path):
    (path := tmp_path / "train.txt").write_text("words")

    @torch.no_grad()
    def validate(model):
        scorers = {}
        for task in range(8):
            scorers[task] = Scorer(path)
        for inputs, _ in loader(wait=0.03):
            scorers[0].update(model(inputs))
        return scorers[0].compute()

    began = time.perf_counter()
    with profiling() as profile:
        validate(Net(0.03).eval())
    elapsed = time.perf_counter() - began
    least = {"scorer-init": 0.5, "data": 0.12, "predict": 0.12, "accumulate": 0.08, "compute": 0.08}
    assert all(profile.seconds[phase] >= seconds for phase, seconds in least.items()), profile
    # The sleeps take 1.19 s. No time is counted twice, and little is left over.
    assert 1.19 <= profile.wall <= elapsed
    assert 0.9 * profile.wall <= profile.spans().seconds.sum() <= profile.wall
    top = profile.hotspots().iloc[0]
    assert (top.source, top.phase, top.file) == (
        "scorers[task] = Scorer(path)",
        "scorer-init",
        __file__,
    )
    assert top.below == "Scorer.__init__ > parse"
    assert kinds(profile)[:2] == ["repeated-read", "setup"]
    read, setup = profile.findings[:2]
    assert (setup.file, setup.line) == (read.file, read.line) == (top.file, top.line)
    assert read.evidence == {"opens": 8, "repeats": 7, "example": str(path)}
