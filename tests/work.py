"""Slow code for the profiler to find. Call it as `work.takes(seconds)`.

It sleeps, unless the `sampled_clock` fixture has replaced it. Then it moves the fake clock on.
"""

import time

import pytest

takes = time.sleep


def exactly(seconds):
    """For `sampled_clock`, where each reading and each sample shifts a time by a little."""
    return pytest.approx(seconds, abs=2e-4)
