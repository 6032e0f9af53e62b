"""The everyday loops on simulated cards, with the real clock and the real sampler.

A loop's error is the largest difference between a phase's share in its profile, and its share in a
run without the profiler, as the simulation counted it. The model's time is one of the phases. Each
is the median of 3 runs, and the profiler's own row is left out.

A short loop has about 120 samples, so each moves a share by 0.8 points. In a full launch queue, the
profile's events move time between `predict` and `wait`, and their sum stays right.
"""

import statistics

import torch
from card import loops
from card.hardware import Machine
from card.plugging import plugged_in
from common import report

import evalkit

RUNS = 3


def one_run(build, device):
    kind = device.partition(":")[0]
    with plugged_in(Machine(kind, 1 if kind == "mps" else 2)) as machine:
        loop, profile, errors = loops.errors_of(build, loops.Rig(device, 64), machine, trials=True)
    return loop.is_right(profile), errors


def on_ranks(build, device):
    def on_a_rank(rank):
        if rank.index == 0:
            return one_run(build, device)
        return [torch.distributed.barrier() for _ in range(4)]  # two runs, each with a warm-up

    return evalkit.launch(on_a_rank, devices=["cpu"] * 2)[0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = [(*it, one_run) for it in loops.IN_ONE_PROCESS]
    right = 0
    for build, device, run in [*cases, (loops.rank_zero_validates_alone, "cuda", on_ranks)]:
        verdicts, errors = zip(*(run(build, device) for _ in range(RUNS)), strict=True)
        usual = {phase: statistics.median(it[phase] for it in errors) for phase in errors[0]}
        right, worst = right + all(verdicts), max(usual, key=usual.get)
        name = f"{build.__name__.replace('_', ' ').capitalize()}, on {device}"
        detail = f"in `{worst}`; the right first finding in {sum(verdicts)} of {RUNS} runs"
        report(f"{name} (simulated): largest error", usual[worst], " points", most=5, detail=detail)
    report("Loops with the right first finding (simulated)", right, "", least=len(cases) + 1)
