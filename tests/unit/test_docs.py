"""The README and the manual are short and complete, and their links lead somewhere."""

import re

import pytest
from helpers import ROOT

from evalkit.diagnosis.finding import all_rules

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "notebooks" / "README.md", *MANUAL]


def test_the_manual_lists_every_kind_of_finding():
    table = (ROOT / "docs" / "findings.md").read_text().partition("## Kinds")[2].partition("##")[0]
    assert set(re.findall(r"`([-\w]+)`", table)) - {"update"} == set(all_rules())


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 11_000


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_a_page_opens_with_a_sample_and_is_in_the_readme(page):
    assert re.match(r"# .*\n\n```(python|bash)\n", page.read_text())
    assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.stem}")
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
