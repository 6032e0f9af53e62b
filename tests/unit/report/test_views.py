import base64
import io
import json
import re
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import pytest
import work
from helpers import Total, numbered
from rich.console import Console

import evalkit

NAMES = ["<script>alert(1)</script>", "[bold]x[/red]", "$\\nope{$", "_a\x1b[2J\nb", "é\udcff{0}%s"]


@pytest.fixture
def profile(sampled_clock):
    with evalkit.profiling() as profile:
        for name in NAMES:
            evalkit.timed.phase(name)(work.takes)(0.02)
        metrics = {name: Total(lambda _: work.takes(0.002)) for name in NAMES}
        evalkit.evaluate(abs, numbered(4), metrics, strategy="thread", workers=1, prefetch=1)
    return profile


def test_names_stay_text_in_a_terminal(profile):
    terminal = io.StringIO()
    Console(file=terminal, force_terminal=True, width=200).print(profile)
    for text in (str(profile), terminal.getvalue()):
        assert all(name in text for name in NAMES[:3])
        assert "_a\\x1b[2J\\nb" in text and "\x1b[2J" not in text
    assert "\x1b" not in str(profile)


def test_names_stay_text_in_data_frames_and_errors(profile, tmp_path):
    profile.save(tmp_path / "saved.json")
    saved = evalkit.Profile.load(tmp_path / "saved.json")
    for table in (saved.summary(), saved.spans(), saved.hotspots(), saved.diff(saved).table):
        assert "\x1b" not in table.to_string() and "_a\\x1b[2J" in table.to_string()
    with pytest.raises(evalkit.InputError, match=r"Cannot read .*a\\x1b\[2J"):
        evalkit.Profile.load(tmp_path / "a\x1b[2J")


def test_names_stay_text_in_html_and_its_picture(profile):
    html = profile._repr_html_()
    assert "<script" not in html and "&lt;script&gt;" in html
    picture = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))
    assert {"caller", "worker 0"} <= {element.text for element in picture.iter()}


@pytest.mark.parametrize("view", ["plot", "plot_timeline"])
def test_plots_draw_any_name_on_the_given_axes(profile, view):
    figure, ax = plt.subplots()
    assert getattr(profile, view)(ax=ax) is ax
    figure.canvas.draw()
    texts = [*ax.get_yticklabels(), *(ax.get_legend().get_texts() if ax.get_legend() else ())]
    assert set(NAMES[:3]) <= {text.get_text().strip() for text in texts}
    plt.close(figure)


def test_the_trace_has_every_span_and_lane(profile, tmp_path):
    profile.to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(profile.spans())
    assert set(profile.spans().lane) <= {e["args"]["name"] for e in events if e["ph"] == "M"}
    assert any(event["ph"] == "C" for event in events)  # the prefetch queue's depth


def test_a_saved_profile_gives_the_same_views(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    assert evalkit.Profile.load(tmp_path / "p.json")._repr_html_() == profile._repr_html_()


def test_an_empty_profile_can_be_shown():
    with evalkit.profiling() as empty:
        pass
    assert "untimed code" in str(empty) and empty._repr_html_()
    assert empty.hotspots().empty and empty.lines().empty and empty.spans().empty
    plt.close(empty.plot().figure)
    plt.close(empty.plot_timeline().figure)
