"""An output replaces only a file of its own kind, and a run without validation replaces none."""

import gzip
import itertools
import json
import shutil

import pytest
import torch
from helpers import ROOT

from evalkit import InputError, Profile, Result, profiling, timed

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"
RESULT = Result.load(SAVED.with_name("result-1.json"))
PROFILE = Profile.load(SAVED)
WRITERS = [PROFILE.save, PROFILE.to_html, PROFILE.to_trace, RESULT.save, RESULT.to_html]


def test_each_output_replaces_its_own_kind_and_no_other(tmp_path):
    for first, second in itertools.product(WRITERS, repeat=2):
        (path := tmp_path / "it").write_bytes(b"")
        first(path)
        before = path.stat().st_ino
        if first is second:
            second(path)
        else:
            with pytest.raises(InputError, match="would overwrite a file that is a"):
                second(path)
        assert (path.stat().st_ino != before) == (first is second)


@pytest.mark.parametrize(
    "content",
    [
        b"print('evalkit-profile')",
        b'{"lr": 0.1, "baseline": {"format": "evalkit-profile"}}',
        b'{"format": ["evalkit-profile"]}',
        b"<!doctype html><title>Notes</title><p><title>evalkit profile</title>",
        b'{"displayTimeUnit": "ms", "traceEvents": []}',
        b"PK\x03\x04\xff\xfe",
        gzip.compress(b"data")[:-3],
    ],
)
def test_nobody_elses_file_is_replaced(tmp_path, content):
    (path := tmp_path / "it").write_bytes(content)
    (link := tmp_path / "link").symlink_to(path)
    for write, name in itertools.product(WRITERS, (path, link)):
        with pytest.raises(InputError, match="Choose another name"):
            write(name)
    assert path.read_bytes() == content


def test_released_and_edited_files_count_as_their_kind(tmp_path):
    edited = json.dumps({"a": 1, **json.loads(SAVED.read_text())}, indent=2).encode("utf-16")
    for content in (SAVED.read_bytes(), edited):
        (path := tmp_path / "it").write_bytes(content)
        PROFILE.save(path)
        assert path.read_bytes() != content


def test_a_run_without_validation_replaces_only_its_like(tmp_path):
    with pytest.raises(RuntimeError), profiling() as failed:
        torch.nn.Linear(2, 2)(torch.ones(3))
    for method in ("save", "to_html", "to_trace"):
        for profile in (failed, failed, PROFILE):
            getattr(profile, method)(path := tmp_path / method)
        before = path.read_bytes()
        with pytest.raises(InputError, match="saw no validation"):
            getattr(failed, method)(path)
        assert path.read_bytes() == before


def test_a_run_that_fails_after_trying_its_model_out_replaces_nothing(tmp_path):
    with pytest.raises(OSError), profiling() as failed, torch.no_grad():
        torch.nn.Linear(2, 2).eval()(torch.ones(1, 2))
        with timed.phase("load"):
            torch.load(tmp_path / "missing.pt")
    with pytest.raises(InputError, match="saw no validation"):
        failed.save(shutil.copy(SAVED, tmp_path / "base.json"))
