"""The corpus under `faster()` as training would run it: several passes in one block.

Training is simulated. Every weight is scaled a little before each pass, so no output can be reused.
It needs the `corpus` extra.

Half of the 8 plain passes come before the block, and half after it. Each figure is from one such
series, so it can be a fifth off, as the rows with no change show.
"""

import gc
import statistics
import time

import torch
from common import report
from corpus import built
from faster_corpus import SCORES, agree, each_case, seeded, used_in

import evalkit

PASSES = 8


def measure(build):
    case = built(build)
    found = (it for it in gc.get_objects() if type(it) is torch.nn.Parameter)
    weights = [(it, it.detach().clone()) for it in found if it.is_floating_point()]

    def passes(numbers):
        seconds, outcomes = 0.0, []
        for number in numbers:
            for weight, first in weights:
                with torch.inference_mode(weight.is_inference()):
                    weight.data.copy_(first * (1 + number / 1000))
            began = time.perf_counter()
            outcomes.append(seeded(case.run))
            seconds += time.perf_counter() - began
        return seconds, outcomes

    # Half of the plain passes come afterwards, so that a drift in speed falls on both.
    before, plain = passes(range(PASSES // 2))
    with evalkit.faster() as run:
        seconds, changed = passes(range(PASSES))
    after, rest = passes(range(PASSES // 2, PASSES))
    is_steady = agree(plain[0], passes([0])[1][0])
    same = all(map(agree, plain + rest, changed)) if is_steady else None
    gain = (before + after) / seconds
    report(build.__name__, gain, detail=f"{used_in(run)}; {SCORES[same]}")
    return gain, same


if __name__ == "__main__":
    gains, same = each_case(measure)
    report("Geometric mean", statistics.geometric_mean(gains), least=1.5)
    report("Worst slow-down", 1 / min(gains), most=1.05)
    compared = f"{len(same) - same.count(None)} were compared"
    report("Scores that differ", same.count(False), "", most=0, detail=compared)
