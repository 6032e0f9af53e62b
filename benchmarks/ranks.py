"""Starting ranks, scaling over them, and the score on 13 samples beside four peers.

All ranks are gloo ranks on this machine's CPU. The model sleeps, so the scaling shows evalkit's own
cost, and not that of GPUs or a network. A warm start forks from a template that is already there.
torchrun and the cold start are timed once.
"""

import os
import socket
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import listed, python, race, report
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import evalkit
from evalkit.distributed.mailbox import Mailbox
from evalkit.metrics import Classification
from evalkit.workshop.stand_ins import SleepingModel

THIRTEEN = TensorDataset((torch.arange(13) >= 3).long(), torch.ones(13).long())
JOIN = """
import time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(f"{time.time()} ", end="")
"""


def starting():
    """From the call until every rank has passed a barrier."""

    def ours():
        began = time.time()
        return (
            max(evalkit.launch(lambda rank: dist.barrier() or time.time(), devices=["cpu"] * 8))
            - began
        )

    cold, warm = ours(), sorted(ours() for _ in range(5))[2]
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        (script := Path(folder, "join.py")).write_text(JOIN)
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        free.close()
        began = time.time()
        said = python(
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=8",
            *address,
            script,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        )
        torchrun = max(map(float, said.split())) - began
    detail = listed({"warm": warm, "cold": cold, "torchrun": torchrun})
    report("8 ranks ready, warm, to torchrun", torchrun / warm, least=15, detail=detail)
    report("8 ranks ready, cold, to torchrun", torchrun / cold, least=4)


def loop(rank, batches, seconds, peeks=False):
    """Seconds from a common start to the result, and what the exchange cost this rank."""
    model, data = SleepingModel(seconds), [(torch.arange(1000), torch.arange(1000))] * batches
    with evalkit.AsyncEvaluator({"m": Classification(1000)}, distributed=True) as pool:
        dist.barrier()
        began, cpu = time.perf_counter(), time.process_time()
        for inputs, target in evalkit.shard(data):
            pool.update(model(inputs), target)
            if peeks:
                pool.peek()
        pool.compute()
        return time.perf_counter() - began, time.process_time() - cpu, Mailbox.bytes_sent


def on(ranks, *args, **options):
    return evalkit.launch(lambda rank: loop(rank, *args, **options), devices=["cpu"] * ranks)


def scaling():
    data, metrics = [(torch.arange(1000), torch.arange(1000))] * 320, {"m": Classification(1000)}
    whole = race(
        {"": lambda: evalkit.evaluate(SleepingModel(0.1), data, metrics, devices=["cpu"] * 8)}, 1
    )[""]
    one = on(1, 320, 0.1)[0][0]
    quiet, peeking = (
        min(max(r[0] for r in on(8, 320, 0.1, peeks=peeks)) for _ in range(2))
        for peeks in (False, True)
    )
    detail = listed({"1 rank": one, "8 ranks": quiet, "`evaluate(devices=)` with start-up": whole})
    report("8 ranks to 1, sleeping model", one / quiet, least=7, detail=detail)
    report("Peeking on every rank at every step", 100 * (peeking / quiet - 1), "%", most=3)
    for ranks in (2, 4, 8, 16):
        results = on(ranks, ranks, 0)
        sent = sum(result[2] for result in results) / 1000
        report(
            f"Rank 0's CPU time for one batch each and `compute`, {ranks} ranks",
            1000 * results[0][1],
            " ms",
            detail=f"{sent:.0f} kB posted in all; 1,000 classes",
        )


def peers(rank):
    import accelerate
    import lightning.pytorch as pl
    import monai
    import torchmetrics

    padded = DataLoader(THIRTEEN, sampler=DistributedSampler(THIRTEEN, shuffle=False))
    accuracy, dice = torchmetrics.classification.BinaryAccuracy(), monai.metrics.DiceMetric()
    for output, target in padded:
        accuracy.update(output, target)
        dice(output.view(1, 1, 1, 1), target.view(1, 1, 1, 1))
    scores = {
        "torchmetrics, DistributedSampler": accuracy.compute(),
        "MONAI, DistributedSampler": dice.aggregate(),
    }

    accelerator = accelerate.Accelerator(cpu=True)
    gathered = [
        accelerator.gather_for_metrics(o == t) for o, t in accelerator.prepare(DataLoader(THIRTEEN))
    ]
    scores["accelerate, `gather_for_metrics`"] = torch.cat(gathered).float().mean()

    class Module(pl.LightningModule):
        def validation_step(self, batch):
            self.log("accuracy", (batch[0] == batch[1]).float().mean(), sync_dist=True)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator="cpu", devices=8, strategy="ddp", **quiet)
    scores["Lightning, its default"] = trainer.validate(
        Module(), DataLoader(THIRTEEN), verbose=False
    )[0]["accuracy"]
    return {name: float(value) for name, value in scores.items()}


def thirteen():
    ours = evalkit.evaluate(
        abs, DataLoader(THIRTEEN), {"m": Classification(2)}, devices=["cpu"] * 8
    )
    scores = {
        "evalkit": ours.metrics["m"]["accuracy"],
        **evalkit.launch(peers, devices=["cpu"] * 8)[0],
    }
    for name, score in scores.items():
        report(
            f"13 samples, 8 ranks: {name}",
            score,
            "",
            detail="right" if abs(score - 10 / 13) < 1e-6 else "wrong: it is 0.769",
        )


if __name__ == "__main__":
    starting()
    scaling()
    thirteen()
