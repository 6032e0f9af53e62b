"""The stand-alone report, in a real browser."""

import json
import re
import subprocess

import pytest
from helpers import python
from unit.report.test_page import HOSTILE, hostile_run, long_run

import evalkit


@pytest.fixture(scope="module")
def profile():
    return hostile_run()


def tip_at(page, selector, share, y):
    page.locator(selector).scroll_into_view_if_needed()
    page.evaluate("new Promise(done => requestAnimationFrame(done))")  # scrolling hides the tip
    x = share * page.locator(selector).bounding_box()["width"]
    page.hover(selector, position={"x": x, "y": y})
    return page.inner_text("#tip")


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


def test_batches_the_flame_graph_and_copying_a_fix(profile, opened):
    page = opened(profile, permissions=["clipboard-read", "clipboard-write"])
    assert "Of 19 batches, the slowest is batch 7" in page.inner_text("#batches")
    assert re.match("(?s)batch 7:.*memory", tip_at(page, "#batches canvas", 7.5 / 19, 100))
    frame = page.locator(".frames button", has_text="slow_for")
    assert frame.bounding_box()["width"] < 500
    frame.click()
    assert frame.bounding_box()["width"] > 900
    page.locator(".edit button").first.click()
    page.locator(".edit").get_by_text("Copied").wait_for()
    bare = next(it for it in profile.findings if not it.fix)
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.endswith(f"test_page.py:{bare.line}") and copied[0] not in "/."
    for article, it in zip(page.locator("article").all(), profile.findings, strict=True):
        assert ("There is nothing to paste, as" in article.inner_text()) == (not it.fix)
    page.locator(".fix button").first.click()
    page.locator(".fix").get_by_text("Copied").wait_for()
    first = next(it.fix for it in profile.findings if it.fix)
    assert page.evaluate("navigator.clipboard.readText()") == first


def test_without_scripts_it_shows_a_picture(profile, opened):
    page = opened(profile, java_script_enabled=False)
    assert page.locator("noscript img").first.is_visible() and page.is_hidden("#timeline")


def test_an_empty_profile_has_a_page(opened):
    with evalkit.profiling() as empty:
        pass
    assert "untimed code" in tip_at(opened(empty), "#timeline canvas", 0.5, 30)


def test_a_million_batches_fit_and_the_slowest_stays_exact(opened, tmp_path):
    page = opened(long_run(1_000_000, slowest=654_321))
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert "predict, 33% of" in tip_at(page, "#timeline canvas", 0.3, 65)
    page.click("button[name=slowest]")
    tip = tip_at(page, "#timeline canvas", 0.5, 65)
    assert tip == "batch 654,321: 50.3 ms\ncaller:\ndata, 50.1 ms"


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
