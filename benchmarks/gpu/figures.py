"""The benchmarks and demos on a card. A peer that is missing skips its own row."""

import functools

import metrics
import torch
from common import listed, race, report
from running import Skip, cuda_only, listed_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit.diagnosis.analysis import Analysis
from evalkit.metrics import Dice, SurfaceDistance
from evalkit.report.profile import record_of
from evalkit.workloads import demos

ALL = {}


def waiting_for(device):
    return torch.cuda.synchronize if device == "cuda" else lambda: None


@listed_in(ALL, what=metrics.WORK)
def to_its_peer(device, folder, what):
    torch.manual_seed(0)
    work, options, _ = metrics.WORK[what]
    batches, ways = work(device, **options)
    print(listed(race({"evalkit": ways["evalkit"]}, 3, waiting_for(device))))
    peer, least = ("MONAI", 20) if work is metrics.hd95 else ("torchmetrics", 1)
    pair = {name: ways[name] for name in ("evalkit", peer)}
    ratio, detail = metrics.speed_up(batches, pair, waiting_for(device))
    report(f"{what}, to {peer}{' on the CPU' * (least > 1)}", ratio, least=least, detail=detail)


@listed_in(ALL)
def hd95_to_monai_on_cucim(device, folder):
    cuda_only(device)
    import cucim  # noqa: F401  (MONAI uses it for tensors on a GPU)

    batches, ways = metrics.hd95(device)
    masks = [it[None] for it in batches[0]]
    theirs = functools.partial(
        metrics.monai.compute_hausdorff_distance, *masks, True, percentile=95
    )
    ratio, detail = metrics.speed_up(batches, {**ways, "MONAI": theirs}, waiting_for(device))
    report("hd95, to MONAI on cuCIM", ratio, detail=detail)


def segmenter(device):
    """With random weights, on spheres. It is smaller on the CPU, where only its logic is tried."""
    torch.manual_seed(0)
    size, width = (96, 32) if device == "cuda" else (24, 4)
    radius = (torch.stack(torch.meshgrid([torch.arange(size)] * 3, indexing="ij")) - size / 2).norm(
        dim=0
    )
    labels = ((radius < size / 3).long() + (radius < size / 5)).expand(24, -1, -1, -1)
    layers = [
        it for n in (1, width, width) for it in (nn.Conv3d(n, width, 3, padding=1), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Conv3d(width, 3, 1)).to(device).eval()
    return model, DataLoader(TensorDataset(labels[:, None].float(), labels), 2)


@listed_in(ALL)
def the_profilers_cost_and_its_share_for_the_model(device, folder):
    model, loader = segmenter(device)

    @torch.no_grad()
    def loop():
        return sum(model(inputs.to(device)).mean().item() for inputs, _ in loader)

    def profiled():
        with evalkit.profiling() as profile:
            loop()
        return profile

    times = race({"plain": loop, "profiled": profiled}, 7, waiting_for(device))
    report(
        "A loop under `profiling()`",
        times["profiled"] / times["plain"],
        most=1.03,
        detail=listed(times),
    )
    (profile := profiled()).save(folder / "unedited.json")
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
            loop()
        events = (it for it in theirs.key_averages() if not it.key.startswith("Mem"))
        kernels = sum(it.self_device_time_total for it in events) / 1e6
        gap = 100 * abs(Analysis(record_of(profile)).model_seconds - kernels) / profile.wall
        report("The `predict` share, to torch.profiler's kernel time", gap, " points", most=5)


@listed_in(ALL)
def the_strategies(device, folder):
    job = *segmenter(device), {"dice": Dice(3), "surface": SurfaceDistance(3)}
    strategies = ["serial", "thread", "process", "gpu"][: 4 if device == "cuda" else 3]
    runs = {it: functools.partial(evalkit.evaluate, *job, strategy=it) for it in strategies}
    print(comparison := evalkit.compare(runs, repeats=2))
    forecast = comparison.profiles["serial"].forecast()
    for name, profile in comparison.profiles.items():
        profile.save(folder / f"{name}.json")
        detail = f"forecast {forecast.get(name, float('nan')):.3g} s"
        report(f"A segmentation under {name}", profile.wall, " s", detail=detail)
    assert "differ" not in comparison.verdict


@listed_in(ALL, name=["digits", "mri", "tagger", "text"])
def the_demo(device, folder, name):
    try:
        for shown in demos.run(name, None, None, None):
            print(shown)
    except (evalkit.UnavailableError, OSError) as missing:  # an extra, or a model's download
        raise Skip(str(missing).splitlines()[0]) from None
