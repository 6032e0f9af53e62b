"""Unedited loops. A sleep is the work being measured, and is long beside the sampler's step."""

import pytest
from helpers import python, script
from pytest import approx
from torch.utils.data import DataLoader
from unit.recording.test_positions import Net, Slow, profiled

from evalkit import Profile

pytestmark = pytest.mark.usefixtures("one_thread")


def by_kind(profile):
    return {finding.kind: finding for finding in profile.findings}


def test_a_scripts_imports_and_start_up_are_not_validation(tmp_path):
    source = """
        import time, torch, slow, decorating
        def validate(model):
            with torch.no_grad():
                for x in torch.ones(5, 2, 4):
                    model(x), time.sleep(0.035)
        @decorating.main
        def train():
            time.sleep(0.5)
            model = torch.nn.Linear(4, 2)
            for epoch in range(4):
                for x in torch.ones(5, 2, 4):
                    loss = model(x).sum()
                    time.sleep(0.015)
                    loss.backward()
                validate(model)
        train()
    """
    (site := tmp_path / "site-packages").mkdir()
    script(site, "import time; time.sleep(1)", "slow.py")
    script(site, "def main(function):\n    return lambda: function()", "decorating.py")
    arguments = ["-m", "evalkit.profile", "--json", "p.json", script(tmp_path, source)]
    assert python(*arguments, cwd=tmp_path, PYTHONPATH=str(site)).returncode == 0
    profile = Profile.load(tmp_path / "p.json")
    often = by_kind(profile)["too-often"]
    assert often.evidence == {"passes": 4, "share": approx(0.7, abs=0.08)}
    assert f"{often.evidence['share']:.0%}" in profile.verdict
    assert profile.seconds["start-up"] > 0.45 and "setup" not in by_kind(profile)
    assert {finding.file for finding in profile.findings} == {".../job.py"}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_slow_step_of_a_loader_is_named_also_in_its_workers(workers):
    loader = DataLoader(Slow(), num_workers=workers)
    profile = profiled(lambda net: [net(inputs) for inputs in loader], Net())
    assert by_kind(profile)["starved"].function == "Slow.decode" and loader.worker_init_fn is None
    assert ("data (in workers)" in set(profile.tree().phase)) == bool(workers)
