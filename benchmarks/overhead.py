"""What evalkit itself costs: for tiny batches, for large outputs, and for large models.

The pools are warm, and their scores must agree before they are timed. The loop by hand uses the
same metric. A rank's memory for a model is its peak, less that with a tiny model.
"""

import resource

import torch
from common import listed, race, report
from torch import nn

import evalkit
from evalkit.metrics import Apply, Classification, Mean


class Right:
    def reset(self):
        self.right = self.seen = 0

    def update(self, output, target):
        self.right += int((output.argmax(1) == target).sum())
        self.seen += len(target)

    def merge(self, other):
        self.right, self.seen = self.right + other.right, self.seen + other.seen

    def compute(self):
        return self.right / self.seen


def under_each_strategy(model, batches, metrics, peers, repeats):
    pools = {
        it: evalkit.AsyncEvaluator(metrics, strategy=it) for it in ("serial", "thread", "process")
    }
    ways = {
        k: lambda it=it: evalkit.evaluate(model, batches, it).metrics for k, it in pools.items()
    }
    scores = [way() for way in (ways | peers).values()]
    torch.testing.assert_close(scores, scores[:1] * len(scores), equal_nan=True)
    times = race(ways | peers, repeats)
    for pool in pools.values():
        pool.close()
    return times


def tiny_batches(count=10_000):
    model, batches = nn.Linear(16, 4), [(torch.rand(8, 16), torch.randint(4, (8,)))] * count

    @torch.no_grad()
    def by_hand():
        (metric := Right()).reset()
        for inputs, target in batches:
            metric.update(model(inputs), target)
        return {"it": metric.compute()}

    times = under_each_strategy(model, batches, {"it": Right()}, {"by hand": by_hand}, 7)
    for name, most in {"serial": 2, "thread": 5, "process": 5}.items():
        detail = listed({it: times[it] for it in (name, "by hand")}, count)
        report(
            f"Tiny batches, to a loop by hand: {name}",
            times[name] / times["by hand"],
            most=most,
            detail=detail,
        )


def language_model():
    """Its last layer, which gives 8 x 512 x 50,257 logits."""
    model, batches = (
        nn.Linear(16, 50_257),
        [(torch.rand(8, 512, 16), torch.randint(50_257, (8, 512)))] * 2,
    )
    metrics = {
        "loss": Mean(
            lambda x, y: nn.functional.cross_entropy(x.flatten(0, 1), y.flatten()), shrink=True
        ),
        "words": Apply(lambda x, y: (x.mT, y), Classification(50_257), shrink=True),
    }
    times = under_each_strategy(model, batches, metrics, {}, 2)
    for name in ("thread", "process"):
        ratio = times[name] / times["serial"]
        report(f"Language-model logits, to serial: {name}", ratio, most=1.1, detail=listed(times))


def peak_of_a_rank(width):
    model = nn.Linear(width, 8192)

    def on_rank(rank):
        evalkit.evaluate(
            model, [(torch.ones(1, width), 0)] * 2, {"it": Mean(lambda x, _: x)}, distributed=True
        )
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    return max(evalkit.launch(on_rank, devices=["cpu"] * 2))


if __name__ == "__main__":
    torch.manual_seed(0)
    tiny_batches()
    language_model()
    size = 4 * 8192**2
    report(
        "A rank's peak memory for a model of 268 MB",
        (peak_of_a_rank(8192) - peak_of_a_rank(1)) / size,
        most=1.3,
    )
