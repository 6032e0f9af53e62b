"""`Finding.option`, in a library that evalkit has never seen."""

import dataclasses
import importlib
import select
import signal
import socket
import sys
import textwrap
import types

import pytest
import torch
import work
from torch import nn
from torch.utils.data import DataLoader

from evalkit import Profile, profiling

pytestmark = pytest.mark.usefixtures("sampled_clock")


class Net(nn.Linear):
    def __init__(self, seconds=0.01):
        super().__init__(4, 4)
        self.seconds = seconds

    def forward(self, inputs):
        work.takes(self.seconds)
        return super().forward(inputs)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def installed(source):
        (folder := tmp_path / "site-packages").mkdir()
        head = "import dataclasses, types, torch, work\nfrom torch.utils.data import DataLoader\n"
        tail = "\ndef plot(output):\n    work.takes(0.1)\n"
        (folder / "newlib.py").write_text(head + textwrap.dedent(source) + tail)
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("newlib")

    yield installed
    sys.modules.pop("newlib", None)


def profiled(function):
    with profiling() as profile, torch.no_grad():
        function()
    return profile


LIBRARY = """
@dataclasses.dataclass
class Config:
    show: bool = True

class Runner:
    def __init__(self, plots=True, every=2, quiet=False, count=3, folder="sk-secret", enabled=True):
        self.plots, self.every, self._silent, self.count = plots, every, quiet, count
        self.folder, self.enabled, self.config, self.started = folder, enabled, Config(), True
        self.args, self.cfg = types.SimpleNamespace(plots=True), dict(val=dict(draw=True))

    @property
    def rate(self):
        return self.every

    def unless_silent(self, output):
        if self._silent:
            return
        plot(output)

    def maybe(self, output, wanted):
        if wanted:
            plot(output)

    def run(self, model, sketches=True):
        if self.enabled:
            for step, inputs in enumerate(DataLoader(torch.ones(16, 4), 2)):
                output = model(inputs)
{}
"""
GUARDS = {
    "if self.plots: plot(output)": ("Runner.plots = True", "plots=False"),
    "self.plots and plot(output)": ("Runner.plots = True", "plots=False"),
    "if self.plots and step < 6: plot(output)": ("Runner.plots = True", "plots=False"),
    "if self.started and self.plots: plot(output)": ("Runner.plots = True", "plots=False"),
    "if not self.plots: continue\nplot(output)": ("Runner.plots = True", "plots=False"),
    "on = self.plots and step < 6\nif on: plot(output)": ("Runner.plots = True", "plots=False"),
    "self.unless_silent(output)": ("Runner.quiet = False", "quiet=True"),
    "self.maybe(output, self.plots)": ("Runner.plots = True", "plots=False"),
    "self.maybe(output, wanted=sketches)": ("Runner.run(sketches=True)", "sketches=False"),
    "if self.args.plots: plot(output)": ("Runner.args.plots = True", "plots=False"),
    "if self.cfg['val'].get('draw'): plot(output)": ("Runner.cfg.val.draw = True", "draw=False"),
    "if getattr(self.config, 'show', 0): plot(output)": ("Config.show = True", "show=False"),
    "if self.every > 0: plot(output)": ("Runner.every = 2", "every=0"),
    "if step % self.every == 0: plot(output)": ("Runner.every = 2", ""),
    "if step % self.rate == 0: plot(output)": ("Runner.every = 2", ""),
    "for _ in range(self.count): plot(output)": ("Runner.count = 3", ""),
    "[plot(output) for _ in range(self.count)]": ("Runner.count = 3", ""),
    "if self.folder is not None: plot(output)": ("Runner.folder", "folder=None"),
    "if self.every > 0: plot(output); self.score = 1": ("Runner.every = 2", ""),
    "plot(output)": (None, ""),
    "if self.started: plot(output)": (None, ""),
    "if self.plots or self.started: plot(output)": (None, ""),
    "self.maybe(output, True)": (None, ""),
}


def guarded(install, code):
    return install(LIBRARY.format(textwrap.indent(code, " " * 16)))


@pytest.mark.parametrize("code", GUARDS)
def test_the_option_is_named_with_its_owner_and_value(install, code, tmp_path):
    runner, model = guarded(install, code).Runner(), Net()
    profiled(lambda: runner.run(model)).save(path := tmp_path / "profile.json")
    (finding,) = Profile.load(path).findings
    assert (finding.kind, finding.option, finding.fix) == ("pictures", *GUARDS[code])
    assert "sk-secret" not in path.read_text()


@pytest.mark.parametrize("code", [it for it, (option, fix) in GUARDS.items() if fix][:8])
def test_the_fix_wins_what_is_at_stake(install, code):
    library, model = guarded(install, code), Net()
    before = profiled(lambda: library.Runner().run(model))
    after = profiled(
        lambda: eval(f"library.Runner({before.findings[0].fix})", {"library": library}).run(model)
    )
    assert before.wall - after.wall == pytest.approx(before.findings[0].seconds, rel=0.01)


def test_reading_the_options_runs_none_of_the_programs_code():
    class Loud:
        def __getattribute__(self, name):
            calls.append(name)
            return True

    class Runner:
        @property
        def plots(self):
            calls.append("plots")
            return True

        def run(self, loud):
            for inputs in torch.ones(8, 2, 4):
                model(inputs)
                if self.plots and loud.batch_size:
                    work.takes(0.1)

    calls, model = [], Net()
    profiled(lambda: Runner().run(Loud()))
    assert calls == ["plots", "batch_size"] * 8


def test_reading_the_options_leaves_variables_and_signals_alone():
    def validate():
        for _ in locals():
            for inputs in torch.ones(8, 2, 4):
                model(inputs), work.takes(0.1)

    model, before = Net(), signal.getsignal(signal.SIGURG)
    assert profiled(validate).findings[0].kind == "slow-metric"
    assert signal.getsignal(signal.SIGURG) is before


def test_a_program_keeps_its_own_use_of_the_signal(request):
    calls, model = [], Net()
    before = signal.signal(signal.SIGURG, lambda *_: calls.append(1))
    request.addfinalizer(lambda: signal.signal(signal.SIGURG, before))
    profiled(lambda: [model(it) for it in torch.ones(30, 2, 4)])
    assert calls == []


def test_a_program_that_listens_for_signals_hears_none():
    model, (ours, theirs) = Net(), socket.socketpair()
    with ours, theirs, profiling(), torch.no_grad():
        theirs.setblocking(False)
        before = signal.set_wakeup_fd(theirs.fileno())
        [model(it) for it in torch.ones(30, 2, 4)]
        signal.set_wakeup_fd(before)
        assert select.select([ours], [], [], 0)[0] == []


def test_a_callback_is_named_with_the_line_that_added_it(install):
    library = install("""
        class Sketcher:
            def after_batch(self, output):
                plot(output)

        class Runner:
            def __init__(self, hooks):
                self.hooks = hooks

            def call(self, name, output):
                for hook in self.hooks:
                    getattr(hook, name)(output)

            def run(self, model):
                for inputs in torch.ones(8, 2, 4):
                    self.call("after_batch", model(inputs))
        """)
    runner, model = library.Runner([library.Sketcher()]), Net()
    (finding,) = profiled(lambda: runner.run(model)).findings
    assert finding.option == "Sketcher in Runner.hooks" and "Leave Sketcher out" in finding.message
    assert "which is added at test_options.py" in finding.message
    assert "library.Runner([library.Sketcher()])" in finding.message


def test_the_value_that_became_the_batch_size_is_named(install):
    library = install("""
        class Runner:
            def __init__(self, train_batch_size=2, batch_size=8, eval_bs=2, depth=2):
                self.args = types.SimpleNamespace(
                    train_batch_size=train_batch_size, batch_size=batch_size, eval_bs=eval_bs
                )
                self.depth = depth

            def run(self, model):
                for inputs in DataLoader(torch.ones(400, 4), self.args.eval_bs):
                    model(inputs)
        """)
    (finding,) = profiled(lambda: library.Runner().run(Net(0.001))).findings
    assert (finding.option, finding.fix) == ("Runner.args.eval_bs = 2", "eval_bs=128")


def test_a_bound_on_the_passes_is_named(install):
    library = install("""
        def predict(model, loader, views=4):
            for inputs in loader:
                for _ in range(views):
                    model(inputs)
        """)
    model, loader = Net(), DataLoader(torch.ones(16, 4), 2)
    (finding,) = profiled(lambda: library.predict(model, loader)).findings
    assert (finding.option, finding.fix) == ("predict(views=4)", "views=1")


def test_a_size_in_a_loops_header_is_no_bound(install):
    library = install("""
        def predict(model, loader, max_bytes=1 << 28):
            for inputs in loader:
                for _ in "four"[:max_bytes]:
                    model(inputs)
        """)
    model, loader = Net(), DataLoader(torch.ones(16, 4), 2)
    (finding,) = profiled(lambda: library.predict(model, loader)).findings
    assert finding.option is None


@dataclasses.dataclass
class Schedule:
    val_check_interval: float = 1.0
    check_val_every_n_epoch: int = 1


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ((1.0, 1), "check_val_every_n_epoch=2"),
        ((0.25, 1), "val_check_interval=0.5"),
        ((0.75, 1), "val_check_interval=1.0"),
        ((50, 1), "val_check_interval=100"),
        (None, "every=4"),
    ],
)
def test_validating_less_comes_last_and_goes_the_right_way(given, fix):
    def fit(options, schedule):
        for step in range(10):
            model(torch.ones(2, 4)).sum().backward()
            if schedule or step % options.every == 0:
                with torch.no_grad():
                    for inputs in DataLoader(torch.rand(8, 4), 2):
                        work.takes(0.003), model(inputs)

    model = Net()
    with profiling() as profile:
        fit(None if given else types.SimpleNamespace(every=2), given and Schedule(*given))
    found = [it for it in profile.findings if it.kind != "training-waits"]
    assert [it.kind for it in found] == ["starved", "too-often"] and found[1].fix == fix


def test_a_slow_line_in_a_library_is_shown_with_the_users(install):
    library = install("""
        class Scorer:
            def __init__(self, task):
                work.takes(0.2)

        def evaluate(model, tasks):
            scorers = [Scorer(task) for task in tasks]
            for inputs in torch.ones(8, 2, 4):
                model(inputs)
        """)
    model = Net()
    profile = profiled(lambda: library.evaluate(model, "abcd"))
    first, top = profile.findings[0], profile.hotspots().iloc[0]
    assert (first.kind, first.file) == ("repeated-build", __file__)
    assert "newlib.py:9 `scorers = [Scorer(task)" in first.message
    assert "library.evaluate(" in first.message and "library.evaluate(" in top.source
    assert "Scorer(task)" in top.library and "Scorer(task)" in str(profile).partition("Findings")[0]
