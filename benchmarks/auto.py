"""`strategy="auto"` against the best fixed strategy. Each run of it starts without a memory."""

import copy

import torch
from common import listed, race, report

import evalkit
from evalkit.metrics import Classification, Mean
from evalkit.workshop.stand_ins import SleepingModel, SlowMetric


class Multiplying(torch.nn.Module):
    """Keeps every core busy."""

    def forward(self, inputs):
        matrix = torch.ones(400, 400)
        for _ in range(8):
            matrix @ matrix
        return inputs


def sorting(output, target):
    return output.repeat(1, 150).sort(1).values[:, 0]


METRICS = {
    "cheap": Classification(100),
    "torch-heavy": Mean(sorting),
    "pure-Python": SlowMetric(0.03, "python"),
}

if __name__ == "__main__":
    batches = [(torch.rand(32, 100), torch.randint(100, (32,))) for _ in range(80)]
    for kind, model in {"sleeping": SleepingModel(0.01), "CPU-bound": Multiplying()}.items():
        for name, metric in METRICS.items():
            results = {}

            def run(strategy, model=model, metric=metric, results=results):
                job = copy.deepcopy(model), batches, {"m": metric}
                results[strategy] = evalkit.evaluate(*job, strategy=strategy)

            ways = ("serial", "thread", "process", "auto")
            times = race({it: lambda it=it, run=run: run(it) for it in ways}, repeats=5)
            print(repr(results["auto"]).partition("'auto' chose")[2][:150])
            ratio = times["auto"] / min(times[it] for it in ways[:3])
            report(
                f"To the best fixed: {kind} model, {name}", ratio, most=1.1, detail=listed(times)
            )
