"""What import-linter cannot check about the layout."""

import ast

from helpers import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "evalkit").rglob("*.py")}


def package(path):
    return path.relative_to(ROOT / "evalkit").parts[0]


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", ""))


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("evalkit"):
            yield from (alias.name for alias in node.names)


def test_no_package_uses_anothers_private_names():
    homes = {}
    for path, tree in SOURCES.items():
        for name in defined_in(tree):
            if name.startswith("_") and not name.startswith("__"):
                homes.setdefault(name, set()).add(package(path))
    assert [
        f"{path.name}: {name}"
        for path, tree in SOURCES.items()
        for name in used_in(tree)
        if name in homes and package(path) not in homes[name] and path.stem != "torch_private"
    ] == []


def test_only_owners_of_threads_and_processes_hold_ctrl_c_back():
    users = {path.stem for path, tree in SOURCES.items() if "uninterrupted" in used_in(tree)}
    assert users == {
        *("loop", "session", "dispatcher", "exchange"),
        *("launcher", "starting", "prefetcher", "data_workers", "driver"),
    }
