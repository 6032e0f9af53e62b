"""A model is captured, copied and saved under the profiler as it is without."""

import io
import random
import zipfile

import captures
import pytest
import torch
from helpers import python

import evalkit
from evalkit import EvalkitWarning, profiling


@pytest.mark.parametrize("way", captures.WAYS)
def test_every_capture_is_the_same_under_the_profiler(way, recwarn):
    def expected():
        with torch.no_grad():
            without_gradients = captures.capture(way, captures.Net().eval())[1]
        plain = captures.capture(way, captures.Net().eval())[1]
        return [plain, without_gradients, plain]

    def seen(**options):
        model, found = captures.Net().eval(), []
        with profiling(**options) as profile:
            found.append(captures.capture(way, model))
            captures.validate(model, lambda: found.append(captures.capture(way, model)))
            found.append(captures.capture(way, model))
            saved = [captures.as_bytes(way, artefact) for artefact, _ in found]
        assert profile.seconds["predict"] > 0
        for archive in (zipfile.ZipFile(io.BytesIO(it)) for it in saved if it):
            for part in map(archive.read, archive.namelist()):
                assert b"evalkit/recording" not in part and b"evalkit.recording" not in part
        return [facts for _, facts in found]

    assert seen() == seen(lines=[captures.Net, captures.validate], trials=True) == expected()
    assert not [it.message for it in recwarn if it.category is EvalkitWarning]


@pytest.mark.slow
def test_what_a_profiled_script_saves_runs_without_evalkit(tmp_path):
    options = ["--trials", "--lines", "Net.forward", "--lines", "validate"]
    done = python("-m", "evalkit.profile", *options, captures.__file__, "save", tmp_path)
    assert done.returncode == 0 and "profiler failed" not in done.stderr, done.stderr
    assert len(list(tmp_path.iterdir())) == 15
    done = python(captures.__file__, "load", tmp_path)
    assert done.returncode == 0, done.stderr


class CountedByDrawing(torch.utils.data.Sampler):
    def __init__(self, source):
        self.shuffle, self.order, self.own = source, list(range(12)), random.Random(0)

    def __iter__(self):
        (random if self.shuffle == "global" else self.own).shuffle(self.order)
        return iter([self.order[at : at + 5] for at in range(0, 12, 5)])

    def __len__(self):
        return sum(1 for _ in self)


@pytest.mark.parametrize("source", ["global", "own"])
def test_a_sampler_that_draws_to_count_gives_the_same_batches(source):
    def loader():
        random.seed(0)
        return torch.utils.data.DataLoader(range(12), batch_sampler=CountedByDrawing(source))

    def two_epochs(batches):
        return [batch.tolist() for _ in range(2) for batch in batches]

    expected = two_epochs(loader())
    with evalkit.profiling():
        assert two_epochs(loader()) == expected
    seen, options = [], {"truth": len, "strategy": "auto", "progress": True}
    metrics = {"n": evalkit.metrics.PerBatch(max, len)}
    evalkit.evaluate(
        seen, loader(), metrics, predict=lambda m, it: m.append(it.tolist()) or 0, **options
    )
    assert seen == expected[:3]
