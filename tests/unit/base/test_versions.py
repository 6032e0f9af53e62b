"""A library that is too old gets a clear error, and the bounds are the same everywhere."""

import importlib
import re
import sys

import ignite.metrics
import monai.metrics
import pytest
import torch
import torcheval.metrics
import torchmetrics
from helpers import ROOT
from lowest import PROJECT, bounds_of

import evalkit
from evalkit import UnavailableError
from evalkit.base.versions import OLDEST, check_versions
from evalkit.workshop import __main__ as set_up_check


def test_every_dependency_and_extra_has_a_lower_bound():
    for extra in PROJECT["optional-dependencies"]:
        assert bounds_of(extra)["torch"]


def test_the_checked_bounds_are_those_of_pyproject():
    assert dict(OLDEST.values()).items() <= bounds_of("test").items()


def test_the_manual_and_the_conda_environment_have_the_same_bounds():
    manual = (ROOT / "docs" / "frameworks.md").read_text()
    assert dict(re.findall(r"`([\w-]+)` (\d[\d.]*\d)", manual)) == dict(OLDEST.values())
    conda = re.findall(r"(?m)^  - (\S+?)>=(.+)", (ROOT / "environment.yml").read_text())
    ours = {name.replace("pytorch", "torch"): it for name, it in conda if name != "python"}
    assert "torch" in ours and ours.items() <= bounds_of("notebooks").items()


@pytest.mark.parametrize("version", ["2.6.0", "2.6.0a0+df5bbc0", "2.10.1+cu128", "3.0", "unknown"])
def test_a_release_from_the_bound_on_passes(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert set_up_check.versions().broken is False


def test_the_error_gives_what_was_found_what_is_needed_and_the_fix(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu124")
    with pytest.raises(UnavailableError) as raised:
        check_versions("torch")
    assert str(raised.value) == (
        'evalkit needs torch 2.6 or later, and found 2.5.1+cu124. Run: pip install "torch>=2.6"'
    )
    assert set_up_check.versions()[1:] == (str(raised.value), True)


@pytest.mark.parametrize("name", ["evaluate", "AsyncEvaluator", "faster", "launch", "tune"])
def test_an_old_torch_is_refused_before_anything_is_imported_from_it(monkeypatch, name):
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(UnavailableError, match=r"found 2\.5\.1"):
        evalkit.__getattr__(name)


@pytest.mark.parametrize(
    "make",
    [
        torchmetrics.SumMetric,
        torcheval.metrics.Sum,
        ignite.metrics.Accuracy,
        monai.metrics.DiceMetric,
    ],
)
def test_an_old_librarys_metric_is_refused(monkeypatch, make):
    library = make.__module__.partition(".")[0]
    monkeypatch.setattr(importlib.import_module(library), "__version__", "0.0.1")
    with pytest.raises(UnavailableError, match=rf"needs {OLDEST[library][0]} .* found 0\.0\.1"):
        evalkit.AsyncEvaluator({"m": make()}, strategy="serial")


def test_a_profile_takes_any_version(monkeypatch):
    for library in filter(sys.modules.__contains__, OLDEST):
        monkeypatch.setattr(sys.modules[library], "__version__", "0.0.1")
    model, metric = torch.nn.Linear(1, 1).eval(), torchmetrics.SumMetric()
    with evalkit.__getattr__("profiling")() as profile, torch.no_grad():
        for batch in torch.utils.data.DataLoader(torch.ones(4, 1)):
            metric.update(model(batch))
    assert len(profile.batches()) == 4
