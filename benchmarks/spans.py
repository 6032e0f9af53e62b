"""What recording costs, and how fast evalkit starts.

Memory and start-up times are measured in new processes. A span's cost is that of an empty block,
against the same under Lightning's `SimpleProfiler`.
"""

import statistics
import tempfile
import time

from common import listed, python, race, report

import evalkit
from evalkit import timed

SPANS = 100_000
MANY = r"""
import re, sys, time, evalkit, matplotlib.pyplot as plt, psutil
from evalkit import profiling, timed
plt.subplots()[0].canvas.draw()
before = psutil.Process().memory_info().rss
with profiling() as profile:
    for _ in range(int(sys.argv[1]) // 2):
        with timed.predict: pass
        with timed.accumulate: pass
peak = int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) * 1024
began = time.perf_counter()
profile.plot().figure.canvas.draw(), profile.plot_timeline().figure.canvas.draw()
print((peak - before) / 1e6, time.perf_counter() - began)
"""
IMPORT = """
import time, torch
began = time.perf_counter()
import evalkit
{}
print(time.perf_counter() - began)
"""


def ours():
    with evalkit.profiling():
        for _ in range(SPANS):
            with timed.predict:
                pass


def lightning():
    profiler = SimpleProfiler()
    for _ in range(SPANS):
        with profiler.profile("predict"):
            pass


if __name__ == "__main__":
    for count, most in ((10**6, 100), (10**7, None)):
        megabytes, plotting = map(float, python("-c", MANY, count).split())
        report(
            f"Peak memory for {count:,} spans",
            megabytes,
            " MB",
            most=most,
            detail=f"both plots: {plotting:.2f} s",
        )

    from lightning.pytorch.profilers import SimpleProfiler

    times = race({"evalkit": ours, "SimpleProfiler": lightning}, 11)
    report(
        "A recorded span, to Lightning's",
        times["evalkit"] / times["SimpleProfiler"],
        most=0.7,
        detail=listed(times, SPANS),
    )

    bare, used = (
        statistics.median(float(python("-c", IMPORT.format(use))) for _ in range(3))
        for use in ("0", "evalkit.evaluate")
    )
    report(
        "`import evalkit` after torch",
        bare,
        " s",
        most=0.1,
        detail=f"with the first use of `evaluate`: {used:.2f} s",
    )
    report(
        "`--help`",
        race({"": lambda: python("-m", "evalkit.profile", "--help")}, 3)[""],
        " s",
        most=1,
    )
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        python(
            "-c",
            f"import os, runpy; os.environ['XDG_CACHE_HOME'] = {cache!r}; "
            "runpy.run_module('evalkit.profile', run_name='__main__')",
        )
        report("The MRI demo, with fitting", time.perf_counter() - began, " s", most=45)
