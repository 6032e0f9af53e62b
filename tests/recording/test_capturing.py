"""A model is captured, copied and saved under the profiler as it is without."""

import io
import zipfile

import captures
import pytest
import torch
from helpers import python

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
