"""The README and the manual are complete, and their links lead somewhere."""

import re

import pytest
from helpers import ROOT

from evalkit.diagnosis.finding import Finding, all_rules

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_manual_lists_every_kind_of_finding():
    listed = re.findall(r"(?m)^\| `([-\w]+)` \|", (ROOT / "docs" / "findings.md").read_text())
    assert sorted(set(listed) - set(Finding.__annotations__)) == sorted(all_rules())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    assert [
        to
        for to in re.findall(r"\]\(([^)#]+)", page.read_text())
        if not to.startswith("https://") and not (page.parent / to).exists()
    ] == []
