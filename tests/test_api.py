"""The public names and signatures. A released one may be added to, and never changed."""

import inspect
import re

import pytest
import torch
from helpers import ROOT, python

import evalkit
from evalkit.diagnosis.finding import Finding
from evalkit.distributed.rank import Rank
from evalkit.evaluation.parts.versus_view import Row, Versus
from evalkit.integrations import ignite, lightning, transformers
from evalkit.pool.peeking import Snapshot
from evalkit.trials.views.tuning import Tuning
from evalkit.validator.result import StepResult

PINNED = ROOT / "tests" / "fixtures" / "api.txt"


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def members(owner, path):
    """Those that evalkit defines, inherited ones included."""
    ours = [base for base in owner.__mro__ if base.__module__.startswith("evalkit.")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        member = getattr(owner, name)
        yield f"{path}.{name}" + (signature(member) if inspect.isroutine(member) else "")


def public():
    result = evalkit.evaluate(
        abs, [(1, 1)], {"m": evalkit.metrics.Mean(max, weight=min)}, ids=lambda it: [0]
    )
    returned = {
        "timed": evalkit.timed,
        "result": result,
        "diff": result.profile.diff(result.profile),
        "finding": Finding("", 0.0, ""),
        "comparison": evalkit.compare({"a": int}, repeats=1),
        "scaling": evalkit.scaling(lambda n: n, n=[1, 2]),
        "tuning": Tuning({}, 0.0, "", (), "", ()),
        "step result": StepResult.of(result, 0, None),
        "versus": Versus((Row("", 0, 0, 0, 0, 0, "", 0),), "", None, None),
        "ranking": evalkit.best_of(
            {"a": abs}, [(1, 1)], {"m": evalkit.metrics.Mean(max, weight=min)}, mode="max"
        ),
        "peek": Snapshot(),
        "prefetcher": evalkit.prefetch([]),
        "stats": evalkit.prefetch([]).stats,
        "rank": Rank(0, 1, torch.device("cpu")),
    }
    for owner, value in returned.items():
        for name in (name for name in dir(value) if name[0] != "_"):
            member = getattr(value, name)
            yield f"<{owner}>.{name}" + (signature(member) if inspect.ismethod(member) else "")
    for module in (evalkit, evalkit.metrics, ignite, lightning, transformers):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            made_for_you = name.endswith(
                ("Profile", "Result", "Metric", "Attachment", "Error", "Warning")
            )
            yield path + (signature(value) if callable(value) and not made_for_you else "")
            if inspect.isclass(value) and module is not lightning:  # its hooks are Lightning's
                yield from members(value, path)
    yield from (f"python -m evalkit.profile {flag}" for flag in flags())


def flags():
    return sorted(
        set(re.findall(r"(?m)^  (-[-\w]+)", python("-m", "evalkit.profile", "-h").stdout))
    )


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(public()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize(
    "name", [name for name in evalkit.__all__ if name[0].islower() or name[-1] in "rs"]
)
def test_the_manual_has_each_signature(name):
    value, manual = getattr(evalkit, name), (ROOT / "docs" / "api.md").read_text()
    assert (
        name + (signature(value) if callable(value) and not name.endswith("Error") else "")
        in manual
    )


def test_workers_do_not_pay_for_the_notebook_libraries():
    worker = "evalkit.pool.strategies.worker_process"
    code = f"import sys, {worker}, evalkit; evalkit.evaluate; print(*sys.modules)"
    assert not {"pandas", "matplotlib", "IPython", "line_profiler", "scipy"} & set(
        python("-c", code).stdout.split()
    )
