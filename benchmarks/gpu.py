"""The metrics and the four strategies on a CUDA card. It saves the profiles for lesson 4."""

import functools
import re
import sys
from pathlib import Path

import metrics
import torch
from common import report

import evalkit
from evalkit.workloads import mri

SAVED = Path(__file__).parents[1] / "notebooks" / "measured"

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and torch finds none.")
    card = torch.cuda.get_device_name()
    torch.manual_seed(0)
    for what, (work, options, _) in metrics.WORK.items():
        batches, ways = work("cuda", **options)
        peer = "MONAI" if work is metrics.hd95 else "torchmetrics"
        pair = {name: ways[name] for name in ("evalkit", peer)}
        ratio, detail = metrics.speed_up(batches, pair, torch.cuda.synchronize)
        on = " on the CPU" * (peer == "MONAI")
        report(f"{card}: {what}, to {peer}{on}", ratio, least=20 if on else 1, detail=detail)

    job = mri.load(built_in=True)
    job.model.cuda()
    strategies = ("serial", "thread", "process", "gpu")
    result = evalkit.compare({s: functools.partial(job.run, strategy=s) for s in strategies})
    folder = SAVED / re.sub(r"\W+", "-", card)
    folder.mkdir(parents=True, exist_ok=True)
    for strategy, row in result.table.iterrows():
        result.profiles[strategy].save(folder / f"{strategy}.json")
        report(
            f"{card}: MRI demo with the built-ins, {strategy}",
            row.seconds,
            " s",
            detail=row.note or "same scores",
        )
