"""What a check or a benchmark runs inside. pytest is not among the core dependencies."""

import functools
import itertools
import os
import sys
import traceback

import evalkit

SKIPPED = 77


class Skip(Exception):
    pass


def cuda_only(device):
    if device != "cuda":
        raise Skip("It needs CUDA.")


def on_device(device):
    """The strategy that scores where the outputs are."""
    return "gpu" if device == "cuda" else "serial"


def listed_in(jobs, **choices):
    """Adds a function of (device, folder) to `jobs`, once for each mix of its other arguments."""

    def add(function):
        for values in itertools.product(*choices.values()):
            name = ", ".join([function.__name__.replace("_", " "), *map(str, values)])
            jobs[name] = functools.partial(function, **dict(zip(choices, values, strict=True)))
        return function

    return add


def attempt(job, device, folder, log):
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        job(device, folder)
    except (Skip, ModuleNotFoundError) as reason:
        print(reason)
        sys.exit(SKIPPED)
    except BaseException:
        traceback.print_exc()
        sys.exit(1)
    finally:
        evalkit.shutdown()
