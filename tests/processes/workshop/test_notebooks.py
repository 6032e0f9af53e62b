import copy
import re

from lessons import build, lessons
from nbformat.v4 import new_code_cell

from evalkit.workshop import __main__ as set_up_check
from evalkit.workshop.exercises import EXERCISES


@lessons
def test_a_lesson_runs_and_each_exercise_fails_until_it_is_solved(path):
    lesson, cells, unsolved_checks = build.read(path), [], []
    for at, cell in enumerate(lesson.cells):
        if build.tagged(cell, "exercise"):  # first as an attendee finds it, then solved
            sources = build.unsolved(cell.source), lesson.cells[at + 1].source
            cells += map(new_code_cell, sources)
            cells[-1].metadata["tags"] = ["raises-exception"]
            unsolved_checks.append(cells[-1])
        cells.append(copy.deepcopy(cell))
        cells[-1].source += "\n" + cell.metadata.get("small", "")
        cells.append(copy.deepcopy(cells[-1]))  # people run a cell twice
        if "small" in cell.metadata:
            cells.append(new_code_cell("import torch; THREADS = torch.get_num_threads()"))
    if any("small" in cell.metadata for cell in cells):
        cells.append(new_code_cell("assert torch.get_num_threads() == THREADS"))
    lesson.cells = cells
    build.execute(lesson)
    assert len(unsolved_checks) == sum(name[:-1] == build.number(path) for name in EXERCISES)
    for error in (cell.outputs[-1] for cell in unsolved_checks):
        assert "is not done yet" in error.evalue and error.traceback == [error.evalue]


YOURS = [
    """
model = torch.nn.Linear(3, 1)
loader = torch.utils.data.DataLoader([(x, x[:1]) for x in torch.rand(64, 3)], 4)
""",
    """
@torch.no_grad()
def validate():
    return {"error": sum((model(x) - y).abs().sum().item() for x, y in loader) / 64}
""",
    """
def ported():
    metrics = {"error": evalkit.metrics.Mean(torch.nn.functional.l1_loss)}
    return evalkit.evaluate(model, loader, metrics).scores
""",
]


def test_the_template_runs_with_only_its_marked_cells_replaced():
    lesson = build.read(build.HERE / "7-your-own-loop.ipynb")
    for cell in lesson.cells:
        cell.source += "\n" + cell.metadata.get("small", "")
    yours = [cell for cell in lesson.cells if build.tagged(cell, "yours")]
    for cell, source in zip(yours, YOURS, strict=True):
        cell.source = source
    build.execute(lesson)
    [*_, last] = (cell for cell in lesson.cells if cell.cell_type == "code")
    assert re.search(r"(?m)^ported .* yes", last.outputs[-1].data["text/plain"])


def test_the_set_up_check_says_how_to_fix_what_it_finds(capsys, monkeypatch):
    assert set_up_check.main() == 0
    assert "a process pool and two ranks answered" in capsys.readouterr().out
    monkeypatch.setattr(set_up_check, "_PACKAGES", ["no-such-package"])
    assert set_up_check.main() == 1
    assert 'pip install ".[notebooks]"' in capsys.readouterr().out
