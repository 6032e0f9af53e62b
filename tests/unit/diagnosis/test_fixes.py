"""Each fix runs as printed, with only the program's own names, and wins what its finding says."""

import ast
import inspect
import linecache
import textwrap

import pytest
import torch
import work
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import evalkit
from evalkit.changes.catalog import precision, threads
from evalkit.diagnosis import fixes
from evalkit.diagnosis.finding import all_rules
from evalkit.recording import drafting

pytestmark = pytest.mark.usefixtures("sampled_clock")


class Net(nn.Module):
    """A call takes `each` for each row, or a third of that while `is_quick` holds."""

    def __init__(self, is_quick=lambda _: False, each=0.006):
        super().__init__()
        self.is_quick, self.each = is_quick, each
        self.layers = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Dropout())

    def forward(self, images):
        work.takes(len(images) * self.each / (3 if self.is_quick(self) else 1))
        return self.layers(images)


class Tagger(nn.Embedding):
    def forward(self, ids, mask):
        work.takes(ids.numel() * 4e-5)
        return super().forward(ids) * mask[..., None]


def padded(samples):
    ids = pad_sequence([it["words"] for it in samples], batch_first=True)
    return ids, ids > 0


IMAGES = DataLoader(torch.rand(64, 2, 3, 3), 4)
TEXTS = [{"words": torch.ones(it).long()} for it in ([120] + [15] * 7) * 8]
LOOP = "for images in dev:\n    net(images).detach().numpy()"
QUIETLY = f"with no_grad():\n{textwrap.indent(LOOP, '    ')}"
PROGRAMS = {
    "gradients": (lambda: Net(lambda _: not torch.is_grad_enabled()).eval(), IMAGES, LOOP),
    "precision": (lambda: Net(lambda _: torch.is_autocast_enabled("cpu")).eval(), IMAGES, QUIETLY),
    "precision, turned off": (
        lambda: Net(lambda _: torch.is_autocast_enabled("cpu")).eval(),
        IMAGES,
        QUIETLY.replace("no_grad()", "no_grad(), autocast('cpu', enabled=False)"),
    ),
    "memory-format": (
        lambda: Net(lambda it: not it.layers[0].weight.is_contiguous()).eval(),
        IMAGES,
        QUIETLY,
    ),
    "oversubscription": (
        lambda: Net(lambda _: torch.get_num_threads() == 1).eval(),
        IMAGES,
        QUIETLY,
    ),
    "padding": (
        lambda: Tagger(2, 2),
        DataLoader(TEXTS, 8, collate_fn=padded),
        "with no_grad():\n    for ids, mask in dev:\n        net(ids, mask)",
    ),
    "train-mode": (Net, IMAGES, QUIETLY),
}


def run(cell, names, **options):
    linecache.cache["<cell>"] = len(cell), None, cell.splitlines(keepends=True), "<cell>"
    with evalkit.profiling(**options) as profile:
        exec(compile(cell, "<cell>", "exec"), names)
    return profile


@pytest.mark.parametrize("name", PROGRAMS)
def test_in_a_cell(name, monkeypatch, request):
    build, loader, cell = PROGRAMS[name]
    monkeypatch.setattr(precision, "cpu_features", lambda: ("bf16",))
    if name == "oversubscription":
        for module in (threads, drafting):
            monkeypatch.setattr(module, "usable_cores", lambda: 1)
        request.addfinalizer(lambda: torch.set_num_threads(1))
        torch.set_num_threads(2)
    names = {"__name__": "__main__", "net": build(), "dev": loader}
    names |= {"no_grad": torch.no_grad, "autocast": torch.autocast}
    before = run(cell, names, trials=True)
    (finding,) = before.findings
    assert finding.kind == name.partition(",")[0]
    above, wraps, _ = finding.fix.partition("    ...")
    after = run(
        above + (textwrap.indent(cell, "    ") if wraps else f"\n{cell}"), names, trials=True
    )
    assert after.findings == []
    assert finding.seconds == approx(before.wall - after.wall, rel=0.1, abs=0.01)


def test_a_fix_that_would_need_a_name_that_the_program_lacks_is_left_out():
    nets = {"first": Net()}
    with evalkit.profiling() as profile, torch.no_grad():
        [nets["first"](it) for it in IMAGES]
    assert [(it.kind, it.fix) for it in profile.findings] == [("train-mode", "")]


def is_never_empty(node):
    if isinstance(node, ast.BoolOp):
        return isinstance(node.op, ast.Or) and is_never_empty(node.values[-1])
    if isinstance(node, ast.IfExp):
        return is_never_empty(node.body) and is_never_empty(node.orelse)
    if isinstance(node, ast.JoinedStr):
        return any(map(is_never_empty, node.values))
    if isinstance(node, ast.Name):
        return bool(getattr(fixes, node.id, ""))
    return bool(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)[:6] == "NoFix."


def test_every_rule_gives_a_fix_or_says_why_it_has_none():
    trees = (
        ast.parse(inspect.getsource(it)) for it in {*map(inspect.getmodule, all_rules().values())}
    )
    calls = [it for tree in trees for it in ast.walk(tree) if isinstance(it, ast.Call)]
    assert not [it for it in calls if ast.unparse(it.func) == "Finding"]
    given = [
        it.value
        for c in calls
        if ast.unparse(c.func) == "found"
        for it in c.keywords
        if it.arg == "fix"
    ]
    assert len(given) >= len(all_rules())
    assert [ast.unparse(it) for it in given if not is_never_empty(it)] == []


READS = """
def words(path, limit=None):
    with open(path) as file:
        work.takes(0.1)
        {}
"""
SCORES = """
score = sum(len(list(words(PATH, task))) for task in tasks)
with no_grad():
    for images in dev:
        net(images)
"""


def reading(ending, folder, tasks=(None,) * 5):
    (folder / "words.txt").write_text("one two three")
    names = {"__name__": "__main__", "work": work, "PATH": str(folder / "words.txt")}
    names |= {"net": Net(each=0.001).eval(), "dev": IMAGES, "no_grad": torch.no_grad}
    names |= {"tasks": tasks, "seen": [], "torch": torch}
    exec(compile(READS.format(ending), "<reader>", "exec"), names)
    profile = run(SCORES, names)
    return profile, next(it for it in profile.findings if it.kind == "repeated-read"), names


def test_caching_a_reader_wins_the_repeats_and_keeps_the_score(tmp_path):
    before, finding, names = reading("return file.read().split()", tmp_path)
    assert names.pop("score") == 15 and "words = functools.cache(words)" in finding.fix
    assert finding.changes_score and before.findings[0] == finding  # a caller may change the list
    after = run(finding.fix + SCORES, names)
    assert names["score"] == 15 and "repeated-read" not in [it.kind for it in after.findings]
    assert finding.seconds == approx(before.wall - after.wall, rel=0.05)


@pytest.mark.parametrize(
    ("ending", "tasks"),
    [
        ("yield from file", [None] * 5),
        ("return [it for it in file if torch.rand(1) < 0.5]", [None] * 5),
        ("return [it for it in file if it not in seen]", [None] * 5),
        ("return file.read()", [[]] * 5),
        ("return file.read()[:limit]", range(5)),
    ],
)
def test_a_reader_that_a_cache_would_break_or_not_help_gets_the_reason(ending, tasks, tmp_path):
    profile, finding, _ = reading(ending, tmp_path, tasks)
    assert finding.fix == ""
    assert "would stay right. The place to edit is <code" in profile._repr_html_()


def test_autocast_leaves_training_and_the_metrics_alone():
    model, inputs = nn.Linear(64, 64), torch.rand(8, 64)
    plain = model(inputs)
    with evalkit.autocast("bf16"):
        assert torch.equal(model(inputs), plain)
        assert nn.Linear(64, 2).requires_grad_(False)(plain).requires_grad
        with torch.no_grad():
            short = model(inputs)
            assert (inputs @ inputs.T).dtype == short.dtype == torch.float32
    assert 0 < (short - plain).abs().max() < 0.05
    with torch.no_grad():
        assert torch.equal(model(inputs), plain)


def test_sorting_by_a_length_that_cannot_be_found_says_what_to_pass():
    with pytest.raises(evalkit.InputError, match="pass a function"):
        list(evalkit.Settings(sort_by="length").rebuild(IMAGES))


def test_autocast_reaches_a_model_that_its_wrapper_does_not_register():
    class Backend(nn.Module):
        def forward(self, inputs):
            return model(inputs)

    model, inputs = nn.Linear(64, 64), torch.rand(8, 64)
    with torch.no_grad(), evalkit.autocast("bf16"):
        assert torch.equal(Backend()(inputs), short := model(inputs))
    assert not torch.equal(short, model(inputs))
