"""The timeline's labels, and the rows that lead to it, measured in a real browser."""

import itertools
import re

import msgspec
import numpy as np
import pytest
from unit.report.test_page import HOSTILE, hostile_run, long_run

import evalkit
from evalkit.report.profile import record_of
from evalkit.timing.record import Batches, Label, Lane, Spans

# Notes each text of the last drawing: its box, and its least contrast with what lies under it.
WATCH = """() => {
  const canvas = document.querySelector("#timeline canvas"), pen = canvas.getContext("2d");
  const scratch = new OffscreenCanvas(2000, 20).getContext("2d", { willReadFrequently: true });
  const paper = matchMedia("(prefers-color-scheme: dark)").matches ? "#121212" : "#fff";
  const linear = (it) => (it <= 10 ? it / 3294.6 : ((it / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const paint = (colour) => Object.assign(scratch, { fillStyle: colour }).fillRect(0, 0, 2000, 20);
  const { fillText, scale } = CanvasRenderingContext2D.prototype;
  pen.scale = (...all) => ((window.texts = []), scale.apply(pen, all));
  pen.fillText = (text, left, y) => {
    const size = pen.measureText(text);
    const [top, bottom] = [y - size.actualBoundingBoxAscent, y + size.actualBoundingBoxDescent];
    paint(pen.fillStyle);
    const ink = light(scratch.getImageData(0, 0, 1, 1).data);
    paint(paper);
    scratch.drawImage(canvas, -Math.ceil(left), -Math.ceil(top));
    const box = [size.width, bottom - top].map((it) => Math.max(it - 1, 1));
    const { data } = scratch.getImageData(0, 0, ...box);
    let contrast = 21;
    for (let at = 0; at < data.length; at += 4) {
      const under = light(data.subarray(at, at + 3));
      contrast = Math.min(contrast, Math.max(ink / under, under / ink));
    }
    texts.push({ text, left, right: left + size.width, top, bottom, y, contrast });
    fillText.call(pen, text, left, y);
  };
}"""
UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}


@pytest.fixture(scope="module")
def profile():
    return hostile_run()


def late_run():
    """Its batches come after ten hours, on lanes with long names."""
    record, late = record_of(long_run(3000, slowest=2345)), 36_000 * 10**9
    spans, rows = record.spans.rows.copy(), record.batches.rows.copy()
    for table, column in itertools.product((spans, rows), ("start", "end")):
        table[column] += late
    others = spans.copy()
    others["lane"], others["own"] = 1, 10**9
    changes = {
        "wall": record.wall + late / 1e9,
        "lanes": (*record.lanes, Lane("W" * 60, "process")),
        "labels": (Label("data", "a long name " * 9), *record.labels[1:]),
        "spans": Spans(np.concatenate([spans, others])),
        "batches": Batches(rows),
    }
    return evalkit.Profile(msgspec.structs.replace(record, **changes))


def watched(page):
    page.evaluate(WATCH)
    return page


def ticks_of(page):
    """The seconds that the axis's labels say."""
    texts, times = page.evaluate("texts"), []
    for it in (it for it in texts if it["y"] == texts[-1]["y"]):
        sign, number, unit = re.fullmatch(r"(\+?)([0-9.]+) (\w+)", it["text"]).groups()
        times.append(float(number) * UNITS[unit] + (times[0] if sign else 0))
    return times


def check_labels(page):
    texts, box = page.evaluate("texts"), page.locator("#timeline canvas").bounding_box()
    for it in texts:
        assert 0 <= it["left"] < it["right"] <= box["width"] + 0.5, it
        assert 0 <= it["top"] < it["bottom"] <= box["height"] and it["contrast"] >= 4.5, it
    for a, b in itertools.combinations(texts, 2):
        is_beside = a["right"] + 2 <= b["left"] or b["right"] + 2 <= a["left"]
        assert is_beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a, b)
    times = ticks_of(page)
    assert len(times) >= 2 and times == sorted(set(times)), texts


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 1400])
def test_labels_are_readable_from_the_whole_run_to_a_microsecond(opened, width, scheme):
    page = watched(opened(late_run(), width, color_scheme=scheme))
    press = "name => document.querySelector(`button[name=${name}]`).click()"
    page.evaluate(press, "slowest")
    assert any(it["text"].startswith("data: a long") for it in page.evaluate("texts"))
    for name in ["clear", *["in"] * 17]:
        page.evaluate(press, name)
        check_labels(page)
    assert page.inner_text("#timeline output").startswith("1 us of")
    assert 36_000 < ticks_of(page)[0] < 36_001
    for _ in range(36):
        page.evaluate(press, "out")
        check_labels(page)
    assert ticks_of(page)[0] == 0


def named(page):
    return {it["text"] for it in page.evaluate("texts")}


def is_in_view(page):
    box = page.locator("#timeline canvas").bounding_box()
    return 0 <= box["y"] <= 800 - box["height"]


@pytest.mark.parametrize("width", [360, 1400])
def test_every_row_and_finding_leads_to_the_timeline(profile, opened, width):
    page = opened(profile, width)
    rows = page.locator("tbody tr:not(#scores tr), article")
    assert rows.count() > 10
    for row in rows.all():
        page.evaluate("document.querySelector('button[name=clear]').click()")
        is_a_row = row.evaluate("it => it.tagName") == "TR"
        row.locator("td:nth-child(2)" if is_a_row else "a").click()
        assert page.is_visible("#picked") and is_in_view(page), row.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".scrolls").evaluate_all(
        "all => all.every(it => it.scrollWidth <= it.clientWidth)"
    )


def test_a_key_zooms_to_a_rows_time_and_pales_the_rest(profile, opened):
    page = watched(opened(profile))
    spans = profile.spans().query("phase == @HOSTILE")
    page.get_by_role("link", name="scorer-init").press("Enter")
    assert max(ticks_of(page)) < spans.start.min() + 0.1 and "scorer-init" in named(page)
    page.get_by_role("link", name="batch 7").press("Enter")
    slow, times = spans.loc[spans.seconds.idxmax()], ticks_of(page)
    assert slow.start - 0.2 < times[0] <= slow.start < slow.end <= times[-1] < slow.end + 0.2
    assert HOSTILE in named(page) and is_in_view(page)
    page.get_by_role("link", name="predict").press("Enter")
    assert HOSTILE not in named(page) and not page.evaluate("document.images.length")
    page.locator("#timeline canvas:focus").press("Escape")
    assert HOSTILE in named(page) and page.is_hidden("#picked")


def test_a_hotspot_leads_to_the_time_of_its_own_line(profile, opened):
    page = watched(opened(profile))
    page.locator("tr", has_text="slow_for(index)").click()
    assert ticks_of(page)[0] > 0.7
    page.locator("tr", has_text="work.takes(0.8)").click()
    assert ticks_of(page)[0] == 0 and ticks_of(page)[-1] < profile.wall - 0.2
