"""`best_of` on the 40 checkpoints of two real training runs, beside a fixed subset of equal cost.

`python best_of.py TRAIN DEV` measures only the tagger, on those CoNLL-U files.

It trains both models first. Wall times are of real calls on the files. For the work and the wrong
winners, each checkpoint's outputs are looked up, so that 100 draws are quick.

Less data saves less. On the 899 sentences of the Perseus Latin treebank, the tagger takes 0.23 of
the work and 0.31 of the wall time. None of its 100 winners is wrong, against 2 for a fixed subset.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import checkpoints
import torch
from common import listed, report
from torch.utils.data import DataLoader

import evalkit
from evalkit.metrics import Apply, PerBatch

WITHIN, DRAWS, TIMED = 0.002, 100, 3


def each_in_full(run):
    """The usual way. Also gives each checkpoint's predictions, and the labels."""
    kept = PerBatch(lambda output, target: (output.argmax(1).byte(), target), list)
    metrics, scores, predictions = run.metrics | {"kept": Apply(lambda *it: it, kept)}, {}, {}
    seconds = 0.0
    for name, file in run.files.items():
        began = time.perf_counter()
        run.model.load_state_dict(torch.load(file, weights_only=True))
        result = evalkit.evaluate(run.model, run.loader, metrics)
        seconds += time.perf_counter() - began - own_seconds(result.profile, "kept")
        scores[name] = result.scores[run.monitor]
        predictions[name], labels = (joined(it) for it in zip(*result.metrics["kept"], strict=True))
    return seconds, scores, predictions, labels


def own_seconds(profile, name):
    spans = profile.spans()
    return spans[spans.name.isin([name, "(copies)"])].seconds.sum()


def joined(batches):
    width = max(it.shape[-1] for it in batches)
    pad = partial(torch.nn.functional.pad, value=-100 if batches[0].dtype == torch.long else 0)
    return torch.cat([pad(it, (0, width - it.shape[-1])) for it in batches])


def draws(seeds, predictions, labels, metrics, monitor):
    """Each checkpoint's outputs are looked up, and all else is as in a real call."""
    models = {name: it.__getitem__ for name, it in predictions.items()}
    loader = DataLoader(range(len(labels)), 32, collate_fn=lambda it: (it, labels[it]))
    found = []
    for seed in seeds:
        ranking = evalkit.best_of(
            models, loader, metrics, monitor=monitor, within=WITHIN, seed=seed
        )
        chance = torch.Generator().manual_seed(seed)
        part = torch.randperm(len(labels), generator=chance)[: round(ranking.work * len(labels))]
        on_it = {
            name: score(metrics, monitor, it[part], labels[part])
            for name, it in predictions.items()
        }
        found.append((ranking.work, ranking.best, max(on_it, key=on_it.get)))
    return found


def score(metrics, monitor, *batch):
    name, key = monitor.split("/")
    metrics[name].reset()
    metrics[name].update(*batch)
    return metrics[name].compute()[key]


def measure(run, pool):
    job, options = (run.files, run.loader, run.metrics), {"monitor": run.monitor, "within": WITHIN}
    evalkit.evaluate(run.model, run.loader, run.metrics)
    plain, scores, *outputs = each_in_full(run)
    times = []
    for seed in range(TIMED):
        began = time.perf_counter()
        ranking = evalkit.best_of(*job, **options, model=run.model, seed=seed)
        times.append(time.perf_counter() - began)
        assert ranking.results[ranking.best].scores[run.monitor] == scores[ranking.best]
    halves = [
        pool.submit(draws, range(it, DRAWS, 2), *outputs, run.metrics, run.monitor) for it in (0, 1)
    ]
    work, *winners = zip(*(row for it in halves for row in it.result()), strict=True)
    ours, fixed = (
        100 * statistics.fmean(max(scores.values()) - scores[it] > WITHIN for it in names)
        for names in winners
    )
    wall = statistics.fmean(times)
    detail = f"{DRAWS} draws, from {min(work):.2f} to {max(work):.2f}"
    report(f"{run.title}: share of the work", statistics.fmean(work), "", most=0.2, detail=detail)
    detail = f"{TIMED} draws; {listed({'best_of': wall, 'each in full': plain})}"
    report("Its share of the wall time, with loading", wall / plain, "", most=0.25, detail=detail)
    detail = f"a fixed subset of equal cost: {fixed:.0f}%"
    report(f"Draws whose winner is not within {WITHIN}", ours, "%", most=5, detail=detail)


if __name__ == "__main__":
    runs = [checkpoints.tagger(*sys.argv[1:]), *([] if sys.argv[1:] else [checkpoints.segmenter()])]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context, torch.set_num_threads, (1,)) as workers:
        for one in runs:
            measure(one, workers)
