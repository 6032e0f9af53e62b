import re

import nbformat
from lessons import build, lessons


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
