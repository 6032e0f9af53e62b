import contextlib
import os
import shutil

import pytest


@pytest.fixture
def opened(tmp_path):
    """Opens the page of a profile or a result, and fails on any error, dialog or request."""
    names = ["chromium", "chromium-browser", "google-chrome"]
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    faults, requests = [], []

    def open_page(profile, width=1000, **options):
        (tmp_path / "report.html").unlink(missing_ok=True)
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
