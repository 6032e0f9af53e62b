"""The built-in metrics beside the fastest of torchmetrics, torcheval and MONAI.

The ratio is to the fastest peer, which has its input checks off and gets its inputs in the form
that it wants. A peer "as it comes" is listed too. Values are checked before any time is reported.
"""

import tracemalloc

import numpy as np
import torch
from common import Peer, listed, race, report
from scipy import ndimage

from evalkit.metrics import AUROC, Classification, Dice, Retrieval, SurfaceDistance

monai, torcheval = Peer("monai.metrics"), Peer("torcheval.metrics")
tm, retrieval, segmentation = (
    Peer(f"torchmetrics.{it}") for it in ("classification", "retrieval", "segmentation")
)
FAST = {"validate_args": False}


def fed(metric, batches):
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def logits(device, scale=1):
    target = torch.arange(50_000 * scale, device=device) % 1000
    scores = torch.randn(50_000, 1000, device=device).scatter_(1, target[:50_000, None], 3.5)
    batches = list(zip(scores.split(256), target[:50_000].split(256), strict=True)) * scale
    macro = {"num_classes": 1000, "average": "macro"}

    def torchmetrics():
        kinds = (tm.MulticlassPrecision, tm.MulticlassRecall, tm.MulticlassF1Score)
        # One compute group, so that the counts are taken once.
        members = {"a": tm.MulticlassAccuracy(1000, average="macro", **FAST)}
        members |= {name: kind(**macro, **FAST) for name, kind in zip("bcd", kinds, strict=True)}
        return list(
            fed(Peer("torchmetrics").MetricCollection(members).to(device), batches).values()
        )

    def theirs(share_argmax):
        kinds = (
            torcheval.MulticlassPrecision,
            torcheval.MulticlassRecall,
            torcheval.MulticlassF1Score,
        )
        metrics = [
            torcheval.MulticlassAccuracy(device=device),
            *(k(**macro, device=device) for k in kinds),
        ]
        for scores, target in batches:
            output = scores.argmax(1) if share_argmax else scores
            for metric in metrics:
                metric.update(output, target)
        return [metric.compute() for metric in metrics]

    def ours():
        result = fed(Classification(1000), batches)
        return [result[key] for key in ("accuracy", "precision", "recall", "f1")]

    return batches, {
        "evalkit": ours,
        "torchmetrics": torchmetrics,
        "torcheval as it comes": lambda: theirs(share_argmax=False),
        "torcheval with one argmax for all": lambda: theirs(share_argmax=True),
    }


def label_maps(device, noise, scale):
    rng = np.random.default_rng(0)
    if noise:
        pair = rng.integers(19, size=(2, 4, 512, 512))
    else:  # regions some tens of pixels across, and a prediction whose borders are off
        fields = rng.normal(size=(19, 4, 16, 16)) + 0.3 * rng.normal(size=(2, 19, 4, 16, 16))
        pair = [
            torch.nn.functional.interpolate(torch.tensor(f), size=512, mode="bicubic").argmax(0)
            for f in fields
        ]
    return [tuple(torch.as_tensor(side).to(device).repeat(scale, 1, 1) for side in pair)]


def miou(device, scale=1, noise=False):
    batches = label_maps(device, noise, scale)

    def theirs():
        flat = [(output.flatten(), target.flatten()) for output, target in batches]
        matrix = fed(torcheval.MulticlassConfusionMatrix(19, device=device), flat)
        return (matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())).mean()

    return batches, {
        "evalkit": lambda: fed(Classification(19), batches)["iou"],
        "torchmetrics": lambda: fed(tm.MulticlassJaccardIndex(19, **FAST).to(device), batches),
        "torchmetrics as it comes": lambda: fed(tm.MulticlassJaccardIndex(19).to(device), batches),
        "torcheval": theirs,
    }


def miou_from_logits():
    scores, target = torch.randn(4, 19, 512, 512), torch.randint(19, (4, 512, 512))
    narrow = scores.bfloat16()
    ways = {
        "evalkit": lambda: fed(Classification(19), [(scores, target)]),
        "from bf16": lambda: fed(Classification(19), [(narrow, target)]),
        "floor (one read)": lambda: (scores.numpy().max(), target.numpy().max()),
    }
    times = race(ways, 11)
    ratio = times["evalkit"] / times["floor (one read)"]
    report("mIoU from 19 channels of logits, to one read", ratio, most=2.5, detail=listed(times))


def dice(device, scale=1, noise=False):
    batches = label_maps(device, noise, scale)

    def theirs():
        metric = monai.DiceMetric(num_classes=19)
        for output, target in batches:
            metric(output[:, None], target[:, None])
        return metric.aggregate()

    options = {"average": "macro", "input_format": "index"}
    return batches, {
        "evalkit": lambda: fed(Dice(19, include_background=True), batches)["dice"],
        "torchmetrics": lambda: fed(segmentation.DiceScore(19, **options).to(device), batches),
        "MONAI": theirs,
    }


def auroc(device, scale=1, calibrated=False):
    target = (torch.rand(5_000_000 * scale, device=device) < 0.5).long()
    scores = (torch.randn(len(target), device=device) + target).sigmoid()
    if calibrated:
        scores = torch.rand_like(scores)
        target = (torch.rand_like(scores) < scores).long()
    batches = list(zip(scores.split(100_000), target.split(100_000), strict=True))
    return batches, {
        "evalkit": lambda: fed(AUROC(), batches),
        "torchmetrics": lambda: fed(tm.BinaryAUROC(**FAST).to(device), batches),
        "torcheval": lambda: fed(torcheval.BinaryAUROC(device=device), batches),
    }


def auroc_by_class(device, scale=1):
    target = torch.arange(50_000 * scale, device=device) % 100
    scores = torch.randn(len(target), 100, device=device).scatter_(1, target[:, None], 2.0)
    batches = list(zip(scores.softmax(1).split(500), target.split(500), strict=True))
    return batches, {
        "evalkit": lambda: fed(AUROC(100), batches),
        "torchmetrics": lambda: fed(tm.MulticlassAUROC(100, **FAST).to(device), batches),
    }


def ndcg(device, scale=1):
    scores = torch.rand(2000 * scale, 200, device=device)
    grades = (torch.rand_like(scores) < scores / 5).long()
    batches = list(zip(scores.split(500), grades.split(500), strict=True))
    queries = torch.arange(len(scores), device=device)[:, None].expand_as(scores).split(500)
    indexed = [(*batch, own) for batch, own in zip(batches, queries, strict=True)]
    return batches, {
        "evalkit": lambda: fed(Retrieval(), batches)["ndcg@10"],
        "torchmetrics": lambda: fed(retrieval.RetrievalNormalizedDCG(top_k=10).to(device), indexed),
    }


def hd95(device, scale=1, volume=128):
    """A lumpy ball about 80 voxels across, and a prediction that is a few voxels off."""
    rng, size = np.random.default_rng(0), round(128 * scale ** (1 / 3))
    radius = np.linalg.norm(np.indices((size,) * 3) - size / 2, axis=0) * 128 / size
    lumps = [ndimage.zoom(rng.normal(size=(8, 8, 8)), size / 8, order=1) for _ in range(2)]
    masks = [radius + 4 * lumps[0] + 3 * lumps[1] < 38, radius + 4 * lumps[0] < 38]
    on_cpu = [torch.from_numpy(np.pad(mask, (0, volume - 128)))[None] for mask in masks]
    batches = [tuple(mask.to(device) for mask in on_cpu)]
    return batches, {
        "evalkit": lambda: fed(SurfaceDistance(2), batches)["hd95"],
        "MONAI": lambda: monai.compute_hausdorff_distance(
            *(m[None] for m in on_cpu), True, percentile=95
        ),
    }


def hd95_of_noise():
    """MONAI is asked only for the largest distance, which is less work."""
    truth = hd95("cpu", volume=256)[0][0][1]
    noise = torch.rand(truth.shape) < 0.5
    ways = {
        "evalkit": lambda: fed(SurfaceDistance(2), [(noise, truth)])["hausdorff"],
        "MONAI": lambda: monai.compute_hausdorff_distance(noise[None], truth[None], True).item(),
    }
    np.testing.assert_allclose(*(way() for way in ways.values()), rtol=1e-5)
    times = race(ways, 1)
    report(
        "hd95 for noise, 256^3", times["MONAI"] / times["evalkit"], least=1, detail=listed(times)
    )


WORK = {
    "50,000 x 1,000 logits: accuracy, precision, recall, F1": (logits, {}, 8),
    "mIoU, 4 x 512 x 512, 19 classes, regions": (miou, {}, 2.5),
    "mIoU, the same, random labels": (miou, {"noise": True}, 2.5),
    "Per-case Dice, regions": (dice, {}, 40),
    "Per-case Dice, random labels": (dice, {"noise": True}, 40),
    "Exact AUROC, 5 million scores": (auroc, {}, 8),
    "Exact AUROC, with `target = rand < score`": (auroc, {"calibrated": True}, 8),
    "AUROC, 100 classes, 50,000 samples": (auroc_by_class, {}, 8),
    "nDCG@10, 2,000 queries of 200": (ndcg, {}, 80),
    "hd95, 128^3": (hd95, {}, 15),
}


def speed_up(batches, ways, after=lambda: None):
    def values(way):
        result = way()
        return [float(value) for value in (result if isinstance(result, list) else [result])]

    for name, way in ways.items():
        np.testing.assert_allclose(values(way), values(ways["evalkit"]), rtol=1e-4, err_msg=name)
    tensors = [tensor for batch in batches for tensor in batch]
    floor = {"floor (one read)": lambda: [(t.numpy() if t.is_cpu else t).max() for t in tensors]}
    times = race({**ways, **floor}, 7, after)
    return min(times[name] for name in ways if name != "evalkit") / times["evalkit"], listed(times)


def cost(work, **options):
    way = work("cpu", **options)[1]["evalkit"]
    tracemalloc.start()
    way()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return race({"": way}, 3)[""], peak


if __name__ == "__main__":
    torch.manual_seed(0)
    for what, (work, options, target) in WORK.items():
        ratio, detail = speed_up(*work("cpu", **options))
        report(what, ratio, least=target, detail=detail)
    miou_from_logits()
    hd95_of_noise()
    for work in (logits, miou, dice, auroc, auroc_by_class, ndcg, hd95):
        (seconds, memory), (more_seconds, more_memory) = cost(work), cost(work, scale=10)
        detail = f"NumPy's peak memory {memory / 1e6:.1f} MB, then {more_memory / 1e6:.1f} MB"
        report(f"Time at 10 times the size: {work.__name__}", more_seconds / seconds, detail=detail)
    report(
        "Time for the same object in 8 times the volume: hd95",
        cost(hd95, volume=256)[0] / cost(hd95)[0],
    )
