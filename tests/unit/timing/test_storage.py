import bz2
import gzip
import json
import lzma
import os

import pytest
from helpers import ROOT

import evalkit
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


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_an_archive_is_known_by_its_name(tmp_path, monkeypatch, suffix, library):
    with evalkit.profiling() as profile:
        pass
    profile.save(plain := tmp_path / "p.json")
    (path := tmp_path / f"p.json.{suffix}").write_bytes(library.compress(plain.read_bytes()))
    assert Profile.load(path).wall == profile.wall
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="damaged archive"):
        Profile.load(path)
    monkeypatch.setattr(storage, "MAX_BYTES", 1 << 20)
    path.write_bytes(library.compress(bytes(2 << 20)))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        Profile.load(path)
