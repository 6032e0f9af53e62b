import json
import os

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit import InputError, Profile, profiling, timed
from evalkit.timing import storage

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"


def test_a_profile_of_format_1_opens_whole():
    profile = Profile.load(SAVED)
    loaded = json.loads(storage.FORMAT.encode(profile._record))

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    saved = json.loads(SAVED.read_text())
    assert within(saved["run"], loaded["run"])
    assert all(
        value for key, value in saved["run"].items() if key != "ended_by"
    )  # it uses them all
    assert sum(profile.seconds.values()) == pytest.approx(profile.wall)
    assert len(profile.hotspots()) and len(profile.lines()) and profile.findings


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: (
            json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n").encode()
        ),
    ],
)
def test_it_opens_however_it_was_saved_again(tmp_path, resave):
    (tmp_path / "p").write_bytes(resave(SAVED.read_text()))
    assert Profile.load(tmp_path / "p")._record == Profile.load(SAVED)._record


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "[" * 100_000, "not an evalkit profile"),
        (lambda text: '{"format": "evalkit-profile", "version": 2, "run": 1}', "Upgrade evalkit"),
        (lambda text: text.replace('"label":[', '"label":[999,', 1), "do not match"),
    ],
)
def test_a_bad_file_gets_the_cause_and_the_fix(tmp_path, content, message):
    (tmp_path / "p").write_text(content(SAVED.read_text()))
    with pytest.raises(InputError, match=message):
        Profile.load(tmp_path / "p")


def test_a_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", storage.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        Profile.load(tmp_path / "huge")


def test_what_is_saved_is_never_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", SAVED.stat().st_size + 1)
    with profiling(auto=False) as profile:
        for _ in timed.batches(range(5000)):
            timed.predict(int)()
    profile.save(tmp_path / "p")
    loaded = Profile.load(tmp_path / "p")
    assert loaded.seconds == pytest.approx(profile.seconds) and len(loaded.spans()) < 1000
    assert loaded.summary().calls["predict"] == 5000


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "p.json").write_text(precious := SAVED.read_text())

    def full_disk(self, data):
        self.write_text("par")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", full_disk)
    with pytest.raises(InputError, match="No space left"):
        Profile.load(SAVED).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [precious]


@settings(max_examples=250)
@given(st.data())
def test_a_damaged_profile_is_refused_or_can_be_shown(tmp_path, data):
    document = json.loads(SAVED.read_text())
    parent, key = document, "run"
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 9)):
        parent = parent[key]
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
    odd = [None, -1, 0, 1, 7, 1e-320, 1e17, 2**59, 2**70, "", "wait", "<b>", [], {}, [[]], True]
    parent[key] = data.draw(st.sampled_from(odd))
    (tmp_path / "p").write_text(json.dumps(document))
    try:
        profile = Profile.load(tmp_path / "p")
    except InputError as error:
        assert "Save it again" in str(error)
        return
    assert sum(profile.seconds.values()) == pytest.approx(profile.wall, abs=1e-5)
    assert profile.verdict in str(profile) and profile._repr_html_()
    assert len(profile.summary()) and len(profile.spans()) == len(document["run"]["spans"]["lane"])
    profile.hotspots(), profile.lines(), profile.diff(profile).verdict
    (tmp_path / "trace").unlink(missing_ok=True)  # an earlier example left it
    profile.to_trace(tmp_path / "trace")
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"]
