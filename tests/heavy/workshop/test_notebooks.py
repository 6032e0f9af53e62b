import importlib.util
import re

import nbformat
import pytest
from helpers import ROOT

spec = importlib.util.spec_from_file_location("build", ROOT / "notebooks" / "build.py")
spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
lessons = pytest.mark.parametrize("path", build.LESSONS, ids=build.number)


@lessons
def test_a_lesson_is_stored_with_clean_outputs_and_current_exercises(path):
    text, lesson = path.read_text(), build.read(path)
    assert len(text) < 1_000_000 and " cores, " in text
    assert not re.search(
        r"/(home|root|Users|tmp|work)/|site-packages", re.sub(r"[\w+/=]{200,}", "", text)
    )
    assert all(cell.execution_count for cell in lesson.cells if cell.cell_type == "code")
    generated = build.exercises(lesson)
    assert build.read(path.parent / "exercises" / path.name) == generated, "run: make lessons"
    assert "# solution" not in nbformat.writes(generated)
