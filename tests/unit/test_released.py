"""What a released evalkit saved gives the values that it gave then, and its imports work."""

import importlib
import json

import pytest
from helpers import ROOT

import evalkit

FIXTURES = ROOT / "tests" / "fixtures"


def rounded(text):
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.6g}")


def test_a_saved_profile_gives_the_same_values():
    profile = evalkit.Profile.load(FIXTURES / "format-1.json")
    findings = [(it.kind, it.seconds) for it in profile.findings]
    hotspots = profile.hotspots().drop(columns="library")
    tables = [profile.summary(), hotspots, profile.lines(), profile.spans().head()]
    found = [profile.seconds, profile.stages, findings, *(it.to_json() for it in tables)]
    assert rounded(json.dumps(found)) == rounded((FIXTURES / "format-1-values.json").read_text())


@pytest.mark.parametrize("line", (FIXTURES / "imports.txt").read_text().splitlines())
def test_a_public_import_works(line):
    module, *names = line.split()
    assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
