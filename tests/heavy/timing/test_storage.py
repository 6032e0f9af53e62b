import json

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit import InputError, Profile

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"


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
