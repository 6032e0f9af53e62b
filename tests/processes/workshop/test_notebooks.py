import copy
import importlib.util

import nbformat
import pytest
from helpers import ROOT
from nbformat.v4 import new_code_cell

from evalkit.workshop import __main__ as set_up_check
from evalkit.workshop.exercises import EXERCISES

spec = importlib.util.spec_from_file_location("build", ROOT / "notebooks" / "build.py")
spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
lessons = pytest.mark.parametrize("path", build.LESSONS, ids=build.number)


@lessons
def test_a_lesson_runs_and_each_exercise_fails_until_it_is_solved(path):
    lesson, cells, unsolved_checks = build.read(path), [], []
    for at, cell in enumerate(lesson.cells):
        if build.tagged(cell, "exercise"):  # first as an attendee finds it, then solved
            sources = build.unsolved(cell.source), lesson.cells[at + 1].source
            cells += [new_code_cell(s, metadata={"tags": ["raises-exception"]}) for s in sources]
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
        assert error.ename == "AssertionError" and error.traceback == [error.evalue]


def test_the_template_runs_with_only_its_one_cell_replaced():
    lesson = build.read(build.HERE / "7-your-own-loop.ipynb")
    for cell in lesson.cells:
        cell.source += "\n" + cell.metadata.get("small", "")
        if build.tagged(cell, "yours"):
            cell.source = """
import torchmetrics
model, metrics = torch.nn.Linear(3, 1), {"error": torchmetrics.MeanSquaredError()}
loader = torch.utils.data.DataLoader([{"x": x, "y": x[:1]} for x in torch.rand(64, 3)], 4)
steps = {"predict": lambda model, batch: model(batch["x"]), "truth": lambda batch: batch["y"]}
"""
    build.execute(lesson)
    assert "error=" in nbformat.writes(lesson) and "classes.accuracy" not in nbformat.writes(lesson)


def test_the_set_up_check_says_how_to_fix_what_it_finds(capsys, monkeypatch):
    assert set_up_check.main() == 0
    assert "a process pool and two ranks answered" in capsys.readouterr().out
    monkeypatch.setattr(set_up_check, "_PACKAGES", ["no-such-package"])
    assert set_up_check.main() == 1
    assert 'pip install ".[notebooks]"' in capsys.readouterr().out
