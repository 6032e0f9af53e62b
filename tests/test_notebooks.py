import copy
import importlib.util
import re

import nbformat
import pytest
from helpers import ROOT

from evalkit.workshop import __main__ as set_up_check
from evalkit.workshop import check
from evalkit.workshop.exercises import EXERCISES

spec = importlib.util.spec_from_file_location("build", ROOT / "notebooks" / "build.py")
spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
lessons = pytest.mark.parametrize("path", build.LESSONS, ids=lambda path: path.name[0])


@pytest.mark.slow
@lessons
def test_a_lesson_runs_and_each_exercise_fails_until_it_is_solved(path):
    lesson, cells, unsolved_checks = build.read(path), [], []
    for at, cell in enumerate(lesson.cells):
        if build.tagged(cell, "exercise"):  # first as an attendee finds it, then solved
            sources = build.unsolved(cell.source), lesson.cells[at + 1].source
            cells += [
                nbformat.v4.new_code_cell(s, metadata={"tags": ["raises-exception"]})
                for s in sources
            ]
            unsolved_checks.append(cells[-1])
        cells.append(copy.deepcopy(cell))
        cells[-1].source += "\n" + cell.metadata.get("small", "")
    lesson.cells = cells
    build.execute(lesson)
    assert len(unsolved_checks) == sum(name.startswith(path.name[0]) for name in EXERCISES)
    assert all(cell.outputs[-1].get("ename") == "AssertionError" for cell in unsolved_checks)


@lessons
def test_a_lesson_is_stored_with_clean_outputs_and_current_exercises(path):
    text, lesson = path.read_text(), build.read(path)
    assert len(text) < 1_000_000 and " cores, " in text
    assert not re.search(
        r"/(home|root|Users|tmp|work)/|site-packages", re.sub(r"[\w+/=]{200,}", "", text)
    )
    assert all(cell.execution_count for cell in lesson.cells if cell.cell_type == "code")
    if generated := build.exercises(lesson):
        assert build.read(path.parent / "exercises" / path.name) == generated, "run: make lessons"
        assert "# solution" not in nbformat.writes(generated)


def test_a_wrong_answer_is_shown_beside_the_expected_one(capsys):
    with pytest.raises(AssertionError, match=r"hint\('6a'\)"):
        check("6a", 10)
    assert "yours     10\n  expected  16" in capsys.readouterr().out


@pytest.mark.slow
def test_the_set_up_check_says_how_to_fix_what_it_finds(capsys, monkeypatch):
    assert set_up_check.main() == 0
    assert "a process pool and two ranks answered" in capsys.readouterr().out
    monkeypatch.setattr(set_up_check, "_PACKAGES", ["no-such-package"])
    assert set_up_check.main() == 1
    assert 'pip install ".[notebooks]"' in capsys.readouterr().out
