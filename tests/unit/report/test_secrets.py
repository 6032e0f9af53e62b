"""A saved profile keeps no secret."""

import base64
import json
import random
import re
import shlex
import string

import msgspec
import pytest
from helpers import ROOT

from evalkit import Profile
from evalkit.base.source import bare_line, bare_lines
from evalkit.base.system.origin import harmless_command
from evalkit.timing.record import Record

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"


class Secrets:
    """`plant` puts a new one in the place of each § and, in digits, of each ¶."""

    def __init__(self, seed):
        self.random, self.planted = random.Random(seed), []

    def plant(self, text):
        def new(mark):
            letters = string.digits[1:] if mark[0] == "¶" else string.ascii_letters + string.digits
            start = "" if mark[0] == "¶" else "K"
            self.planted.append(start + "".join(self.random.choices(letters, k=14)))
            return self.planted[-1]

        return re.sub("[§¶]", new, text)

    def found_in(self, text):
        pictures = re.findall(r"base64,([\w+/=]+)", text)
        text += "".join(base64.b64decode(it).decode(errors="replace") for it in pictures)
        return [it for it in self.planted if it[1:11] in text]


ARGUMENTS = [
    *("-p§", "-p", "§", "--key=§", "--to", "-§", "--to", "--§", "¶", "--account", "¶", "-¶"),
    *("https://me:§@h.invalid/d?sig=§", "a=x,token=§", "+token=§", "§==", "§=1", '{"k": "§"}'),
    *("Authorization: Bearer §", "-m", "§", "§.py", "--", "-§"),
]


def test_an_older_file_is_saved_again_without_its_secrets(tmp_path):
    secrets, document = Secrets(2), json.loads(SAVED.read_text())
    run = document["run"]
    lines = ['f("§")  # §', "§={f()}", '§(1)""", f())', "f('§", "§", "say § (twice)", '§(1)", f()']
    for at, frame in enumerate(run["frames"]):
        frame["source"] = secrets.plant(lines[at % len(lines)])
        frame["file"] = secrets.plant("/home/§/") + frame["file"]
    listing = ["def f():", ' x = """§', "§(1)", '§""" # §', ' f(f"{x["§"]}")', " f('§"]
    for line, source in zip(run["lines"], listing, strict=False):
        line["source"] = secrets.plant(source)
    run["command"] = secrets.plant(shlex.join(["/§/python", "/§/job.py", *ARGUMENTS]) + " 'a §")
    run["repeats"][0]["subject"] = secrets.plant("/data/§")
    run["lanes"][1]["name"] = secrets.plant("§")
    run["scoring"]["reason"] = secrets.plant("it is slow. 'process' failed: §")
    run["trials"] = [{"kind": "gradients", "note": secrets.plant("the replay failed with E: §")}]
    (tmp_path / "old").write_text(json.dumps(document))
    profile = Profile.load(tmp_path / "old")
    for write in (profile.save, profile.to_html, profile.to_trace):
        write(path := tmp_path / write.__name__)
        assert not secrets.found_in(path.read_text() + profile._repr_html_())
    assert Profile.load(tmp_path / "save").seconds == profile.seconds


@pytest.mark.parametrize(
    ("command", "saved"),
    [
        (
            "/a/python -u /a/v.py --lr 1e-3 -b 8 --fp16 x",
            "python -u v.py --lr 1e-3 -b 8 --fp16 HIDDEN",
        ),
        ("python -m a.b n=100000 +k=v --pin 1234", "python -m a.b n=100000 +k=HIDDEN --pin HIDDEN"),
        ("python -c code more", "python -c HIDDEN HIDDEN"),
        ("python -uccode more", "python HIDDEN HIDDEN"),
        ("python - word", "python HIDDEN HIDDEN"),
        ("python v.py --token --word", "python v.py --token HIDDEN"),
        (
            "python -m evalkit.profile --json a --trials -m b -m c",
            "python -m evalkit.profile --json HIDDEN --trials -m b -m HIDDEN",
        ),
    ],
)
def test_a_command_keeps_names_and_numbers(command, saved):
    assert harmless_command(command) == harmless_command(saved) == saved


def test_saved_advice_still_says_where_and_what(tmp_path):
    (old := Profile.load(SAVED)).save(tmp_path / "p")
    new = Profile.load(tmp_path / "p")
    before, after = ([(it.kind, it.line, it.fix) for it in p.findings] for p in (old, new))
    assert after == before and 'with open("...") as file:' in {
        it.source for it in new._record.frames
    }


def test_code_stays_readable():
    source = 'if x:\n\ty = f(b["k"], 0.5, """a\nb""", n=1_000)  # why\n'
    assert bare_lines(source) == ("if x:", '\ty = f(b["..."], 0.5, "..."', ", n=1_000)", "")
    assert bare_line("with open('a') as file:") == 'with open("...") as file:'


def texts(kind, path=""):
    """The paths to every field that holds text."""
    if isinstance(kind, msgspec.inspect.StrType):
        yield path
    for field in getattr(kind, "fields", ()):
        yield from texts(field.type, f"{path}.{field.name}".lstrip("."))
    for name in ("item_type", "key_type", "value_type"):
        yield from texts(getattr(kind, name), path) if hasattr(kind, name) else ()
    for inner in getattr(kind, "types", ()):
        yield from texts(inner, path)


def test_every_text_of_a_record_has_been_thought_about():
    """A new field needs a line in report/redaction.py, unless it is known to be harmless."""
    of_a_frame = {"redacted": "file source module", "harmless": "function role submodule"}
    redacted = """command commit ended_by lanes.name labels.phase labels.name samples.phase
        lines.file lines.source repeats.subject trials.note feeds.name scoring.mergeable
        scoring.in_order scoring.kinds scoring.reason scores directions"""
    harmless = """machine.cpu machine.gpu machine.torch machine.python machine.features
        model_calls.model model_calls.device model_calls.dtype model_calls.repeated trials.kind
        lines.function scoring.strategy memory.growth.variable worker_samples.phase
        model_calls.head model_calls.frozen.module trials.value variables options.owner options.name
        options.value options.off faster.changes.change faster.changes.target faster.changes.note
        faster.changes.kind model_calls.layers hang.ranks.call hang.ranks.through
        passes.name repeats.reader"""
    names = " ".join(of_a_frame.values()).split()
    tables = "frames", "worker_frames", "hang.ranks.line", "hang.ranks.worker_line"
    frames = {f"{table}.{name}" for table in tables for name in names}
    known = {*redacted.split(), *harmless.split(), *frames}
    assert set(texts(msgspec.inspect.type_info(Record))) == known
