"""notebooks/build.py as a module, and a mark that runs a test on each lesson."""

import importlib.util

import pytest
from helpers import ROOT

spec = importlib.util.spec_from_file_location("build", ROOT / "notebooks" / "build.py")
spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
lessons = pytest.mark.parametrize("path", build.LESSONS, ids=build.number)
