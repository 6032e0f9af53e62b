"""The public names and signatures. A released one may be added to, and never changed."""

import inspect

import pytest
from helpers import ROOT, python

import evalkit
from evalkit.integrations import ignite, lightning

PINNED = ROOT / "tests" / "fixtures" / "api.txt"


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def public():
    result = evalkit.evaluate(abs, [(1, 1)], {"m": evalkit.metrics.Mean(max, weight=min)})
    returned = {
        "timed": evalkit.timed,
        "a result": result,
        "a diff": result.profile.diff(result.profile),
        "a comparison": evalkit.compare({"a": int}, repeats=1),
        "a scaling": evalkit.scaling(lambda n: n, n=[1, 2]),
        "a prefetcher": evalkit.prefetch([]),
        "stats": evalkit.prefetch([]).stats,
    }
    for owner, value in returned.items():
        yield f"{owner}: {', '.join(name for name in dir(value) if name[0] != '_')}"
    for module in (evalkit, evalkit.metrics, ignite, lightning):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            built_for_you = name in ("Profile", "Metric", "Attachment") or name.endswith(
                ("Error", "Warning")
            )
            yield path + (signature(value) if callable(value) and not built_for_you else "")
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                if key[0] != "_" and module is not lightning:
                    yield f"{path}.{key}" + (
                        "" if isinstance(member, property) else signature(getattr(value, key))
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
    code = "import sys, evalkit.pool.service, evalkit; evalkit.evaluate; print(*sys.modules)"
    assert not {"pandas", "matplotlib", "IPython", "line_profiler", "scipy"} & set(
        python("-c", code).stdout.split()
    )
