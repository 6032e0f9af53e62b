import pytest
import sweep

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("library", sweep.PACKAGES)
def test_every_class_gives_the_librarys_own_result(library):
    outcomes = sweep.sweep(library)
    assert "wrong" not in outcomes
    assert len(outcomes.get("mergeable", []) + outcomes.get("in order", [])) > 15
    table = sweep.table(library, outcomes)
    if table.split("\n")[1] in sweep.DOC.read_text():  # the docs are of this version
        tried = [row for row in table.splitlines() if row.startswith(("| mergeable", "| refused"))]
        assert all(row in sweep.DOC.read_text() for row in tried), "run python tests/sweep.py"
