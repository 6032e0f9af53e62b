"""The profiler never breaks a program, and leaves no patch behind."""

import pytest
from unit.recording.test_instruments import check_one_warning_and_no_harm


def broken(*_, **__):
    raise RuntimeError("broken on purpose")


@pytest.mark.parametrize(
    "hook",
    [
        "instruments.sampler.Sampler._tick",
        "instruments.file_reads.FileReads._note",
        "instruments.cpu_time.CpuTime.begin_span",
        "instruments.cpu_time.CpuTime.end_span",
        "torch_instruments.model_calls.ModelWatcher._look",
        "torch_instruments.model_calls.ModelWatcher._look_at_output",
    ],
)
def test_a_hook_that_fails_gives_one_warning(monkeypatch, hook):
    monkeypatch.setattr(f"evalkit.recording.{hook}", broken)
    check_one_warning_and_no_harm()
