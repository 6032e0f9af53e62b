"""The profiler never breaks a program, and leaves no patch behind."""

from helpers import python


def test_nested_profiles_may_both_wait_for_torch():
    code = (
        "import evalkit\nwith evalkit.profiling(), evalkit.profiling() as p:\n"
        "    import torch; torch.nn.ReLU()(torch.ones(1))\nassert p.seconds['predict']"
    )
    done = python("-W", "error::UserWarning", "-c", code)
    assert (done.returncode, done.stderr) == (0, "")
