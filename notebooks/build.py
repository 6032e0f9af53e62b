"""Runs the lessons again, keeps their outputs, and regenerates the exercises.

`python notebooks/build.py` does all of them, and `python notebooks/build.py 3` only lesson 3.

In a cell tagged "exercise", the value of each statement that ends in `# solution` becomes `...`.
A cell's "small" metadata is code that the tests add to it, to run the lesson at a small size.
"""

import ast
import copy
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent


def number(path):
    return path.name.partition("-")[0]


LESSONS = sorted(HERE.glob("[0-9]*.ipynb"), key=lambda path: int(number(path)))


def read(path):
    return nbformat.read(path, as_version=4)


def tagged(cell, tag):
    return tag in cell.metadata.get("tags", ())


def unsolved(source):
    lines = source.split("\n")
    statements = [
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign | ast.Return)
    ]
    for node in sorted(statements, key=lambda node: -node.lineno):
        if lines[node.end_lineno - 1].endswith("# solution"):
            start = lines[node.value.lineno - 1][: node.value.col_offset].rstrip("(")
            lines[node.lineno - 1 : node.end_lineno] = [f"{start}...  # your code here"]
    return "\n".join(lines)


def exercises(lesson):
    """The lesson without outputs or solutions."""
    notebook = copy.deepcopy(lesson)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
            cell.source = unsolved(cell.source) if tagged(cell, "exercise") else cell.source
    return notebook


def execute(notebook):
    options = {"record_timing": False, "coalesce_streams": True, "timeout": 170}
    with tempfile.TemporaryDirectory() as folder:  # for the files that a lesson writes
        client = NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options)
        client.execute(env={**os.environ, "EVALKIT_QUIET": "1"})


def main(numbers):
    for path in LESSONS:
        if not numbers or number(path) in numbers:
            lesson, began = read(path), time.monotonic()
            execute(lesson)
            nbformat.write(lesson, path)
            nbformat.write(exercises(lesson), HERE / "exercises" / path.name)
            print(
                f"{path.name}: {time.monotonic() - began:.0f} s, {path.stat().st_size // 1000} kB"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
