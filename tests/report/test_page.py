"""The stand-alone report, in a real browser."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time

import msgspec
import numpy as np
import pytest
import torch
from helpers import python
from torch.utils.data import DataLoader

import evalkit
from evalkit.report.pictures.palette import colour
from evalkit.report.pictures.timeline import timeline
from evalkit.report.profile import record_of
from evalkit.timing.record import BATCH, SPAN, Batches, Label, Lane, Machine, Record, Spans

HOSTILE = "</script><img src=x onerror=alert(1)><!--"


def slow_for(index):
    time.sleep(0.25 if index == 7 else 0.01)


@pytest.fixture(scope="module")
def profile():
    model = torch.nn.Linear(4, 4).eval()
    with evalkit.profiling() as profile:
        time.sleep(0.8)
        for index, batch in enumerate(DataLoader(torch.zeros(38, 4), 2)):
            model(batch)
            with evalkit.timed.phase(HOSTILE):
                slow_for(index)
    record = record_of(profile)
    return evalkit.Profile(msgspec.structs.replace(record, command=HOSTILE, scores={HOSTILE: 0.5}))


def long_run(batches, slowest):
    """Three phases of about 100 us for each batch. One batch has 50 ms more of `data`."""
    lengths = np.random.default_rng(0).integers(90_000, 110_000, 3 * batches)
    lengths[3 * slowest] += 50_000_000
    spans, rows = np.zeros(3 * batches, SPAN), np.zeros(batches, BATCH)
    spans["label"], spans["own"], spans["end"] = [0, 1, 2] * batches, lengths, lengths.cumsum()
    spans["start"] = spans["end"] - lengths
    rows["start"], rows["end"] = spans["start"][::3], spans["end"][2::3]
    rows["samples"], rows["memory"] = 8, 10**9 + 100 * np.arange(batches)
    record = Record(
        wall=spans["end"][-1] / 1e9,
        started=0,
        machine=Machine("cpu", 2, 2),
        lanes=(Lane("caller", "caller"),),
        labels=(Label("data"), Label("predict"), Label("accumulate")),
        spans=Spans(spans),
        batches=Batches(rows),
    )
    return evalkit.Profile(record)


@pytest.fixture
def opened(tmp_path):
    """Opens a profile's page, and fails on any error, dialog or request."""
    names = ["chromium", "chromium-browser", "google-chrome"]
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    faults, requests = [], []

    def open_page(profile, width=1000, **options):
        profile.to_html(tmp_path / "report.html")
        page = chromium.new_page(viewport={"width": width, "height": 800}, **options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    with contextlib.ExitStack() as stack:
        playwright = stack.enter_context(sync_playwright())
        chromium = playwright.chromium.launch(executable_path=browser, args=quiet)
        stack.callback(chromium.close)
        yield open_page
    assert not faults and all(it.endswith("report.html") or it[:5] == "data:" for it in requests)


def tip_at(page, selector, share, y):
    page.locator(selector).scroll_into_view_if_needed()
    page.evaluate("new Promise(done => requestAnimationFrame(done))")  # scrolling hides the tip
    x = share * page.locator(selector).bounding_box()["width"]
    page.hover(selector, position={"x": x, "y": y})
    return page.inner_text("#tip")


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "ink"), [("light", 0), ("dark", 255)])
def test_it_is_readable_on_a_phone_and_names_stay_text(profile, opened, scheme, ink):
    page = opened(profile, 390, color_scheme=scheme)
    assert page.inner_text("#verdict") == profile.verdict.replace("`", "")
    assert HOSTILE in page.inner_text("#scores") and "alert" not in page.inner_text("header")
    assert not page.evaluate("document.images.length")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    sizes = "[...document.body.querySelectorAll('*')].map(it => getComputedStyle(it).fontSize)"
    assert min(float(size[:-2]) for size in page.evaluate(sizes)) >= 12
    colour = page.evaluate("getComputedStyle(document.querySelector('td')).color")
    assert colour == f"rgb({ink}, {ink}, {ink})"


@pytest.mark.slow
def test_the_timeline_starts_on_the_loop_and_names_what_is_pointed_at(profile, opened):
    page, canvas = opened(profile), "#timeline canvas"
    assert tip_at(page, canvas, 0.03, 65).startswith("batch 0:")
    page.click("button[name=all]")
    whole = page.inner_text("#timeline output")
    assert "batch" not in tip_at(page, canvas, 0.2, 65)
    page.dblclick(canvas)
    assert page.inner_text("#timeline output") != whole
    page.click("button[name=slowest]")
    assert re.match(f"batch 7: .*\ncaller:\n{re.escape(HOSTILE)}", tip_at(page, canvas, 0.5, 65))


@pytest.mark.slow
def test_batches_the_flame_graph_and_copying_a_fix(profile, opened):
    page = opened(profile, permissions=["clipboard-read", "clipboard-write"])
    assert "Of 19 batches, the slowest is batch 7" in page.inner_text("#batches")
    assert re.match("(?s)batch 7:.*memory", tip_at(page, "#batches canvas", 7.5 / 19, 100))
    frame = page.locator(".frames button", has_text="slow_for")
    assert frame.bounding_box()["width"] < 500
    frame.click()
    assert frame.bounding_box()["width"] > 900
    page.locator(".fix button").first.click()
    page.get_by_text("Copied").wait_for()
    first = next(it.fix for it in profile.findings if it.fix)
    assert page.evaluate("navigator.clipboard.readText()") == first


@pytest.mark.slow
def test_without_scripts_it_shows_a_picture(profile, opened):
    page = opened(profile, java_script_enabled=False)
    assert page.locator("noscript img").first.is_visible() and page.is_hidden("#timeline")


@pytest.mark.slow
def test_an_empty_profile_has_a_page(opened):
    with evalkit.profiling() as empty:
        pass
    assert "untimed code" in tip_at(opened(empty), "#timeline canvas", 0.5, 30)


@pytest.mark.slow
def test_a_million_batches_fit_and_the_slowest_stays_exact(opened, tmp_path):
    page = opened(long_run(1_000_000, slowest=654_321))
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert "predict, 33% of" in tip_at(page, "#timeline canvas", 0.3, 65)
    page.click("button[name=slowest]")
    tip = tip_at(page, "#timeline canvas", 0.5, 65)
    assert tip == "batch 654,321: 50.3 ms\ncaller:\ndata, 50.1 ms"


@pytest.mark.slow
def test_a_report_has_its_command_and_commit_but_no_secret(tmp_path):
    script, saved, page = (tmp_path / it for it in ("job.py", "p.json", "p.html"))
    script.write_text("import time\ntime.sleep(0.1)")
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init"], ["commit", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:10]
    secrets = ["--hf_token", "s3", "--api-key=s3", "db.password=s3", "https://me:s3@host/x"]
    outputs = ["--json", saved, "--html", page]
    python("-m", "evalkit.profile", *outputs, script, *secrets, "--max_new_tokens", "5")
    run = json.loads(saved.read_text())["run"]
    assert run["commit"] == commit and commit in page.read_text()
    assert run["command"].endswith(
        " job.py --hf_token HIDDEN --api-key=HIDDEN db.password=HIDDEN HIDDEN --max_new_tokens 5"
    )


def test_the_json_has_the_verdict_and_the_findings(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    saved = json.loads((tmp_path / "p.json").read_text())
    assert saved["verdict"] == profile.verdict and saved["findings"]
    assert [(it["kind"], it["seconds"], it["fix"], it["line"]) for it in saved["findings"]] == [
        (it.kind, it.seconds, it.fix, it.line) for it in profile.findings
    ]


def test_time_between_samples_is_not_drawn_as_untimed():
    """Samples of `accumulate` cover half of the first 100 ms, and none of the next 200."""
    spans = np.zeros(10, SPAN)
    spans["start"], spans["own"] = np.arange(10) * 10**7, 10**7
    spans["end"] = spans["start"] + 5 * 10**6
    labels = (Label("accumulate", source="sampled"),)
    record = record_of(long_run(1, slowest=0))
    record = msgspec.structs.replace(record, wall=0.3, spans=Spans(spans), labels=labels)
    sampled, untimed = timeline(record).strips[0].boxes
    assert (sampled.start, untimed.start) == pytest.approx((0, 0.115), abs=0.001)
    assert untimed.colour == colour("unaccounted")


def test_a_notebook_enlarges_a_short_loop(profile):
    assert "The validation loop, enlarged" in profile._repr_html_()
    assert "enlarged" not in long_run(10, slowest=3)._repr_html_()
