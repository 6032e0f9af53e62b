"""Runs benchmarks, each in its own process, and rewrites their figures.

A figure that has a row in docs/benchmarks.md is rewritten there. All others go to figures.csv.
"""

import argparse
import ast
import csv
import io
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from evalkit.base.system.files import write_atomically
from evalkit.base.system.machine import cpu_name, usable_cores

HERE = Path(__file__).parent
PAGE, REST = HERE.parent / "docs" / "benchmarks.md", HERE / "figures.csv"
MARK = "<!-- Below here, written by `make bench`. -->\n"
COLUMNS = ["Group", "Figure", "Measured", "Target", "Met", "Beside"]
WITHOUT_DOWNLOADS = [
    *("spans", "diagnosis", "forecast", "handover", "pools", "feeding", "ranks", "metrics"),
    *("overhead", "strain", "auto", "background", "trainer", "parts", "best_of", "gate"),
    *("simulated", "hangs", "advice"),
]
WITH_THEIR_OWN_TORCH = [
    *("corpus", "drop_ins", "false_alarms", "faster", "faster_corpus", "faster_epochs")
]
NAMES = [*WITHOUT_DOWNLOADS, "tuning", *WITH_THEIR_OWN_TORCH]


def measured(name):
    command = [sys.executable, HERE / f"{name}.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            if line.startswith("FIGURE"):
                row = [name, *json.loads(line.removeprefix("FIGURE"))]
                print(" | ".join(row), flush=True)
                yield row
    if run.returncode:
        sys.exit(f"benchmarks/{name}.py failed, so its old rows are kept.")


def this_machine():
    return (
        f"{cpu_name()}, {usable_cores()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}, NumPy {version('numpy')}."
    )


def record(name, rows):
    """Replace one group's figures."""
    prose, _, table = PAGE.read_text().partition(MARK)
    machine, _, _, _, *lines = table.strip().splitlines()
    main = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    places = {tuple(row[:2]): at for at, row in enumerate(main)}
    if gone := {it for it in places if it[0] == name} - {tuple(row[:2]) for row in rows}:
        sys.exit(f"{PAGE.name} has a row that is no longer measured. Rename or remove it: {gone}")
    rest = [row for row in list(csv.reader(REST.read_text().splitlines()))[1:] if row[0] != name]
    for row in rows:
        if (at := places.get(tuple(row[:2]))) is None:
            rest.append([cell.strip("*") for cell in row])
        else:
            main[at] = row
    machine = machine if name in WITH_THEIR_OWN_TORCH else this_machine()
    lines = "".join(f"| {' | '.join(row)} |\n" for row in [COLUMNS, ["---"] * len(COLUMNS), *main])
    write_atomically(PAGE, f"{prose}{MARK}\n{machine}\n\n{lines}".encode())
    rest.sort(key=lambda row: NAMES.index(row[0]))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([COLUMNS, *rest])
    write_atomically(REST, text.getvalue().encode())


def summary(name):
    return ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text())).partition("\n")[0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="groups:\n" + "\n".join(f"  {name:15}{summary(name)}" for name in NAMES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", help="by default, all that need no download")
    names = parser.parse_args().groups
    if unknown := set(names) - set(NAMES):
        parser.error(f"There is no group {unknown.pop()}. Choose from: {', '.join(NAMES)}.")
    for name in names or WITHOUT_DOWNLOADS:
        record(name, list(measured(name)))


if __name__ == "__main__":
    main()
