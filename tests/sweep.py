"""Every metric class of four libraries, against the library's own serial result.

`python tests/sweep.py` rewrites tests/fixtures/metric-classes.md.
"""

import copy
import importlib
import inspect
import itertools
import pkgutil
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from torch import rand, randint

import evalkit
from evalkit.metrics.adapters import adapt
from evalkit.metrics.contract import can_merge
from evalkit.trials.agreement import worst_difference

DOC = Path(__file__).parent / "fixtures" / "metric-classes.md"
MARK = "<!-- Below here, written by `python tests/sweep.py`. -->\n"
PACKAGES = {
    "torchmetrics": ("torchmetrics", "Metric"),
    "torcheval": ("torcheval.metrics", "Metric"),
    "ignite": ("ignite.metrics", "Metric"),
    "MONAI": ("monai.metrics", "Metric"),
}
NEEDS_A_DOWNLOAD = {
    *("ARNIQA", "BERTScore", "CLIPImageQualityAssessment", "CLIPScore", "InfoLM", "FID"),
    *("DeepImageStructureAndTextureSimilarity", "DeepNoiseSuppressionMeanOpinionScore"),
    *("FrechetAudioDistance", "FrechetInceptionDistance", "InceptionScore"),
    *("KernelInceptionDistance", "LearnedPerceptualImagePatchSimilarity", "PerceptualPathLength"),
    *("MemorizationInformedFrechetInceptionDistance", "NonIntrusiveSpeechQualityAssessment"),
}


def labels(*shape, classes=3):
    count = torch.Size(shape).numel()
    return (torch.arange(count) % classes)[torch.randperm(count)].view(shape)


def one_hot(*shape):
    return torch.nn.functional.one_hot(labels(*shape), 3).movedim(-1, 1)


def sentences(count):
    words = ["the", "cat", "sat", "on", "a", "mat"]
    return [" ".join(words[i] for i in randint(6, (8,))) for _ in range(count)]


def boxes(scored):
    corners = rand(3, 2) * 20
    found = {"boxes": torch.cat([corners, corners + 50], 1), "labels": labels(3)}
    return {**found, "scores": rand(3)} if scored else found


def answers():
    ids = [str(int(randint(10**9, ()))) for _ in range(2)]
    truth = [{"answers": {"answer_start": [0], "text": sentences(1)}, "id": i} for i in ids]
    return [{"prediction_text": sentences(1)[0], "id": i} for i in ids], truth


def detections():
    return [boxes(True)], [{**boxes(False), "iscrowd": torch.zeros(3)}]


# The first that a class accepts is the one that it is tested on.
INPUTS = {
    "classes": lambda: (rand(12, 3).softmax(1), labels(12)),
    "binary": lambda: (rand(12), labels(12, classes=2)),
    "multilabel": lambda: (rand(12, 3), labels(12, 3, classes=2)),
    "values": lambda: (rand(12) + 0.1, rand(12) + 0.1),
    "labels": lambda: (labels(12), labels(12)),
    "vectors": lambda: (rand(12, 3).softmax(1), rand(12, 3).softmax(1)),
    "masks": lambda: (one_hot(2, 16, 16), one_hot(2, 16, 16)),
    "float masks": lambda: (one_hot(2, 16, 16).float(), one_hot(2, 16, 16).float()),
    "images": lambda: (rand(2, 3, 48, 48), rand(2, 3, 48, 48)),
    "large images": lambda: (rand(1, 1, 180, 180), rand(1, 1, 180, 180)),
    "one value": lambda: (rand(12),),
    "one matrix": lambda: (rand(12, 3),),
    "one label": lambda: (labels(12, classes=2),),
    "one count": lambda: (labels(12, 3),),
    "one image": lambda: (rand(2, 3, 16, 16),),
    "scalar": lambda: (rand(()),),
    "groups": lambda: (rand(12), labels(12, classes=2), labels(12, classes=2)),
    "class groups": lambda: (rand(12, 3), labels(12), labels(12, classes=2)),
    "text": lambda: (sentences(2), sentences(2)),
    "references": lambda: (sentences(2), [[s] for s in sentences(2)]),
    "tokens": lambda: ([s.split() for s in sentences(2)], [[s.split()] for s in sentences(2)]),
    "words": lambda: (rand(2, 5, 3), labels(2, 5)),
    "class words": lambda: (rand(2, 3, 5), labels(2, 5)),
    "signals": lambda: (rand(2, 2, 600), rand(2, 2, 600)),
    "spectra": lambda: (rand(2, 9, 9, 2), rand(2, 9, 9, 2)),
    "points": lambda: (rand(2, 9, 3), rand(2, 9, 3)),
    "boxes": detections,
    "panoptic": lambda: (labels(2, 6, 6, 2), labels(2, 6, 6, 2)),
    "instances": lambda: (labels(2, 2, 8, 8), labels(2, 2, 8, 8)),
    "sharpened": lambda: (
        rand(2, 3, 32, 32),
        {"ms": rand(2, 3, 16, 16), "pan": rand(2, 3, 32, 32), "pan_lr": rand(2, 3, 16, 16)},
    ),
    "answers": answers,
    "tasks": lambda: ({"a": rand(12)}, {"a": rand(12)}),
    "many classes": lambda: (rand(12, 9), labels(12)),
    "binary floats": lambda: (rand(12), labels(12, classes=2).float()),
    "ensemble": lambda: (rand(12, 3), rand(12)),
}


def absolute_error(first, second):
    return (
        (first - second).abs().flatten(1).mean(1)
        if first.ndim > 1
        else (first - second).abs().mean()
    )


def settings(library):
    """Values for the constructors' required arguments, by name."""
    common = {
        **dict.fromkeys(["num_classes", "num_labels", "n_gram"], 3),
        **dict.fromkeys(["min_precision", "min_recall", "min_sensitivity", "min_specificity"], 0.5),
        "beta": 2.0,
        "p": 3,
        "num_groups": 2,
        "threshold": 0.5,
        "data_range": 1.0,
        "max_val": 1.0,
        "things": {0, 1},
        "stuffs": {2},
        "class_thresholds": [1.0, 1.0],
        "spatial_dims": 2,
        "mouth_map": [0, 1],
        "top_k": [2],
        "groups": [0, 1],
        "labels": None,
    }
    if library == "torchmetrics":
        from torchmetrics import MeanAbsoluteError as Error
        from torchmetrics.classification import MulticlassRecall
        from torchmetrics.functional.audio import signal_noise_ratio

        inner = dict.fromkeys(["base_metric", "wrapped_metric"], Error())
        return {
            **common,
            **inner,
            "metric": MulticlassRecall(3, average=None),
            "num_outputs": 3,
            "task_metrics": {"a": Error()},
            "metric_func": signal_noise_ratio,
            "operator": torch.add,
            "metric_a": Error(),
            "metric_b": 1.0,
        }
    if library == "ignite":
        from ignite.metrics import Accuracy

        functions = {"loss_fn": torch.nn.functional.cross_entropy, "op": torch.add, "f": abs}
        return {
            **common,
            **functions,
            "compute_fn": lambda a, b: float(a.sum()),
            "metrics": {"a": Accuracy()},
            "base_metric": Accuracy(),
        }
    return {**common, "loss_fn": absolute_error}


def classes(library):
    name, base = PACKAGES[library]
    package = importlib.import_module(name)
    modules = [package]
    for info in pkgutil.iter_modules(package.__path__, f"{name}."):
        if info.ispkg and not info.name.endswith((".functional", ".utilities")):
            modules.append(importlib.import_module(info.name))
    found = {}
    for module in modules:
        for kind in vars(module).values():
            if inspect.isclass(kind) and issubclass(kind, getattr(package, base)):
                dispatches = "_ClassificationTaskWrapper" in {b.__name__ for b in kind.__mro__}
                if not (inspect.isabstract(kind) or dispatches or kind.__name__.startswith("_")):
                    found[kind] = kind.__name__
    return sorted(found, key=lambda kind: (kind.__name__, kind.__module__))


def build(kind, library):
    known, parameters = settings(library), inspect.signature(kind.__init__).parameters
    wanted = [
        p for p in list(parameters.values())[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    required = {p.name: known[p.name] for p in wanted if p.default is p.empty}
    if "num_classes" in parameters and library != "MONAI":
        required["num_classes"] = 3
    if kind.__name__ == "MetricsLambda":
        return known["base_metric"] * 2
    required |= {
        "RunningAverage": {"src": known.get("base_metric")},
        "TopKMultilabelAccuracy": {"k": 2},
    }.get(kind.__name__, {})
    return kind(**required)


def own_result(library, metric, batches):
    metric = copy.deepcopy(metric)
    if library == "ignite":
        from ignite.engine import Engine

        engine = Engine(lambda _, batch: batch if len(batch) > 1 else batch[0])
        metric.attach(engine, "it")
        engine.run(copy.deepcopy(batches))
        return metric.compute()
    for batch in copy.deepcopy(batches):
        (metric if library == "MONAI" else metric.update)(*batch)
    return metric.aggregate() if library == "MONAI" else metric.compute()


def sweep(library, strategies=("serial", "thread", "process")):
    """Class names by outcome. A class whose score differs from the library's is under "wrong"."""
    torch.manual_seed(0)
    data = {name: [make() for _ in range(6)] for name, make in INPUTS.items()}
    outcomes, groups = defaultdict(list), defaultdict(dict)
    for kind in classes(library):
        name = kind.__name__
        name += f" ({kind.__module__.split('.')[-2]})" * any(
            name in v for v in (*outcomes.values(), *groups.values())
        )
        if kind.__name__ in NEEDS_A_DOWNLOAD:
            outcomes["not tried: needs a download"].append(name)
            continue
        try:
            metric = build(kind, library)
            merges = can_merge(adapt(metric, name))
        except evalkit.InputError:
            outcomes["refused"].append(name)
            continue
        except (ImportError, RuntimeError):
            outcomes["not tried: needs another package"].append(name)
            continue
        except (KeyError, ValueError, TypeError):
            outcomes["not tried: needs special arguments"].append(name)
            continue
        for form, batches in data.items():
            try:
                expected = own_result(library, metric, batches)
            except Exception:
                continue
            if not worst_difference(expected, own_result(library, metric, batches), {}).allowed:
                outcomes["in order; draws random numbers, so no two runs agree"].append(name)
            else:
                groups[form][name] = metric, expected, "mergeable" if merges else "in order"
            break
        else:
            outcomes["not tried: needs special arguments"].append(name)
    wrong = set()
    for (form, members), strategy in itertools.product(groups.items(), strategies):
        metrics = {name: metric for name, (metric, _, _) in members.items()}
        with evalkit.AsyncEvaluator(metrics, strategy=strategy, workers=2, max_bytes=2**20) as pool:
            for step, batch in enumerate(data[form]):
                pool.update(*batch)
                if step == 2:
                    pool.peek()
            scores = pool.compute()
        found = {n: worst_difference(members[n][1], scores[n], {None: 1e-4}) for n in members}
        # A score that should be 0 is all rounding.
        wrong |= {n for n, it in found.items() if not it.allowed and it.size > 1e-8}
    for members in groups.values():
        for name, (_, _, outcome) in members.items():
            outcomes["wrong" if name in wrong else outcome].append(name)
    return {outcome: sorted(names) for outcome, names in sorted(outcomes.items(), reverse=True)}


def table(library, outcomes):
    version = importlib.import_module(PACKAGES[library][0].split(".")[0]).__version__
    rows = [
        f"| {outcome} | {len(names)} | {', '.join(names)} |" for outcome, names in outcomes.items()
    ]
    return "\n".join(
        [
            f"\n## {library} {version}\n",
            "| Outcome | Classes | |",
            "| --- | --- | --- |",
            *rows,
            "",
        ]
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tables = [table(library, sweep(library)) for library in PACKAGES]
    DOC.write_text(DOC.read_text().partition(MARK)[0] + MARK + "".join(tables))
