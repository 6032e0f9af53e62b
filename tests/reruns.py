"""Runs unit tests again, with a value of a fixture that tests/unit leaves out."""

import importlib
import inspect
import re

import pytest
from helpers import ROOT


def unit_tests_with(fixture, value, indirect=False):
    """A test class for each unit module that uses the fixture, by name."""
    classes, tests = {}, ROOT / "tests"
    given = pytest.mark.parametrize(fixture, [value], indirect=indirect)
    for path in sorted((tests / "unit").rglob("test_*.py")):
        if not re.search(rf"\b{fixture}\b", path.read_text()):
            continue
        parts = path.relative_to(tests).with_suffix("").parts
        module = importlib.import_module(".".join(parts))
        found = {
            name: staticmethod(test)
            for name, test in vars(module).items()
            if name.startswith("test_") and uses(test, module, fixture)
        }
        if found:
            marks = [*marks_of(module), given]
            name = "_".join(["Test", *parts[1:-1], parts[-1].removeprefix("test_"), fixture])
            classes[name] = type(name, (), {**found, "pytestmark": marks})
    return classes


def marks_of(owner):
    marks = getattr(owner, "pytestmark", [])
    return marks if isinstance(marks, list) else [marks]


def uses(test, module, fixture):
    """Not if the test has a parameter of its own by that name."""
    marks = [*marks_of(test), *marks_of(module)]
    for names in (it.args[0] for it in marks if it.name == "parametrize"):
        if fixture in re.findall(r"\w+", str(names)):
            return False
    asked = [name for it in marks if it.name == "usefixtures" for name in it.args]
    return fixture in [*asked, *inspect.signature(test).parameters]
