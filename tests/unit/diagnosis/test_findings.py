"""Each rule, both ways, on records that are built to order."""

import re

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

import evalkit
from evalkit import InputError, Profile
from evalkit.report.pictures.palette import colour
from evalkit.report.profile import record_of
from evalkit.timing.record import (
    SPAN,
    Costs,
    Frame,
    Label,
    Lane,
    Load,
    Machine,
    Record,
    Repeats,
    Sample,
    Scoring,
    Spans,
)

WAITS, NATIVE, PYTHON, ALL_CORES = (0, 0), (1, 0), (1, 1), (4, 0)


def run(*, before=(), each=(), after=(), lanes=None, threads=4, times=20, **fields):
    """20 batches on 4 cores. A step is (phase[/name], seconds, (cores, GIL share))."""
    labels, loads, rows = [], {}, []
    all_lanes = {Lane("caller", "caller"): [*before, *list(each) * times, *after], **(lanes or {})}
    for lane, steps in enumerate(all_lanes.values()):
        now = 0
        for name, seconds, load in steps:
            label, length = Label(*name.split("/")), round(seconds * 1e9)
            labels += [label] * (label not in labels)
            loads[labels.index(label)] = Load(labels.index(label), *load)
            rows.append((lane, labels.index(label), 0, now, now + length, length))
            now += length
        fields.setdefault("wall", now / 1e9)
    spans, machine = Spans(np.array(rows, SPAN)), Machine("cpu", 4, threads)
    common = {"lanes": tuple(all_lanes), "labels": tuple(labels), "loads": tuple(loads.values())}
    return Profile(Record(started=0, machine=machine, spans=spans, **common, **fields))


def scoring(strategy="serial", workers=0, mergeable=True, kind="mine.Metric", nbytes=100):
    return Scoring(
        strategy, workers, ("m",) * mergeable, ("m",) * (not mergeable), {"m": kind}, nbytes
    )


MODEL = ("predict", 0.1, WAITS)


def workers(load, waited, count=2):
    lanes = {
        Lane(f"worker {n}", "thread"): [("accumulate/m", 2 + waited, load)] for n in range(count)
    }
    return {
        "lanes": lanes,
        "after": [("wait/backlog full", waited, load)],
        "scoring": scoring("thread", count),
    }


def ranks(slowest):
    lanes = {
        Lane(f"rank {n}", "rank"): [("predict", slowest if n == 2 else 2, WAITS)] for n in range(4)
    }
    return {"lanes": lanes, "before": [("wait/ranks", slowest, WAITS)]}


CASES = {
    "setup": lambda bad: run(before=[("scorer-init", 5 if bad else 0.05, PYTHON)], each=[MODEL]),
    "slow-metric": lambda bad: run(each=[MODEL, ("accumulate/m", 0.1 if bad else 0.002, NATIVE)]),
    "copying": lambda bad: run(
        each=[MODEL, ("accumulate/(packing)", 0.1 if bad else 0.002, PYTHON)]
    ),
    "slow-truth": lambda bad: run(each=[MODEL, ("truth", 0.1 if bad else 0.002, PYTHON)]),
    "slow-compute": lambda bad: run(
        each=[MODEL], after=[("compute/m", 3 if bad else 0.03, PYTHON)]
    ),
    "starved": lambda bad: run(each=[("data", 0.1 if bad else 0.002, WAITS), MODEL]),
    "loader-startup": lambda bad: run(
        before=[("data/start-up", 2 if bad else 0.01, WAITS)], each=[MODEL]
    ),
    "oversubscription": lambda bad: run(
        each=[("predict", 0.1, ALL_CORES)], threads=64 if bad else 4
    ),
    "busy-machine": lambda bad: run(each=[("predict", 0.1, NATIVE)], queued=1.5 if bad else 0.01),
    "backlog": lambda bad: run(each=[MODEL], **workers(NATIVE, 3 if bad else 0.01)),
    "gil": lambda bad: run(each=[MODEL], **workers(PYTHON if bad else NATIVE, 9 if bad else 0.01)),
    "worker-startup": lambda bad: run(
        before=[("wait/worker start-up", 3 if bad else 0.05, WAITS)], each=[MODEL]
    ),
    "straggler": lambda bad: run(**ranks(5 if bad else 2.1)),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_fault_is_the_only_finding_and_its_absence_gives_none(kind):
    assert [finding.kind for finding in CASES[kind](True).findings] == [kind]
    assert CASES[kind](False).findings == []


@pytest.mark.parametrize(("first", "kind"), [(0.001, "gil"), (0.1, "starved")])
def test_data_that_is_only_slow_beside_worker_threads_is_waiting_for_the_gil(first, kind):
    profile = run(
        before=[("data", first, PYTHON), MODEL],
        each=[("data", 0.1, PYTHON), MODEL],
        **workers(PYTHON, 0.01, count=1),
    )
    assert [finding.kind for finding in profile.findings] == [kind]


def test_a_workers_slow_first_batch_is_not_a_slow_metric():
    steps = [("accumulate/m", 5, NATIVE), *[("accumulate/m", 0.01, NATIVE)] * 19]
    profile = run(
        each=[MODEL],
        after=[("wait/workers finishing", 3.2, WAITS)],
        lanes={Lane("worker 0", "process"): steps},
        scoring=scoring("process", 1),
    )
    assert [(it.kind, it.seconds) for it in profile.findings] == [("worker-startup", approx(3.2))]


@pytest.mark.parametrize(("entry", "fix"), [("evaluate", "strategy='process'"), ("script", "")])
def test_processes_are_advised_where_a_second_run_repays_their_start(entry, fix):
    each = [("predict", 0.1, PYTHON), ("accumulate/m", 0.1, PYTHON)]
    costs = Costs(first_start=3.0)
    (finding,) = run(each=each, scoring=scoring(), entry=entry, costs=costs).findings
    assert finding.fix == fix and "pays from 2 runs in one program" in finding.message
    assert "would save about 0 s" not in finding.message


@pytest.mark.parametrize(("slowest", "expected"), [(2.7, []), (2.75, [2])])
def test_a_straggler_works_a_quarter_longer_than_the_mean(slowest, expected):
    assert [it.evidence["rank"] for it in run(**ranks(slowest)).findings] == expected


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("bad", [False, True])
def test_a_verdict_is_two_or_three_short_sentences(kind, bad):
    sentences = re.split(r"(?<=\.) ", CASES[kind](bad).verdict)
    assert len(sentences) == 2 + bad and all(len(it.split()) <= 20 for it in sentences)


@pytest.mark.parametrize(
    ("kind", "suggested"),
    [
        ("monai.metrics.hausdorff_distance.HausdorffDistanceMetric", "SurfaceDistance"),
        ("torchmetrics.classification.f_beta.MulticlassF1Score", "Classification"),
        ("evalkit.metrics.surface.SurfaceDistance", None),
        ("seqeval.metrics.sequence_labeling.f1_score", None),
    ],
)
def test_a_built_in_is_suggested_only_for_its_equivalents(kind, suggested):
    profile = run(each=[MODEL, ("accumulate/m", 0.2, NATIVE)], scoring=scoring(kind=kind))
    fixes = [finding.fix for finding in profile.findings if finding.kind == "built-in"]
    assert fixes == [f"from evalkit.metrics import {suggested}"] * bool(suggested)


@pytest.mark.parametrize(("wait", "wins"), [("worker start-up", []), ("backlog full", [3])])
def test_a_built_in_can_only_win_the_waits_for_its_metric(wait, wins):
    lanes = {Lane("worker 0", "process"): [("accumulate/m", 3, NATIVE)]}
    pool = scoring("process", 1, kind="monai.metrics.HausdorffDistanceMetric")
    profile = run(before=[(f"wait/{wait}", 6, WAITS)], each=[MODEL], lanes=lanes, scoring=pool)
    assert [it.seconds for it in profile.findings if it.kind == "built-in"] == wins


@pytest.mark.parametrize(
    ("pool", "fix"),
    [
        (scoring("thread", 4), "strategy='process'"),
        (scoring("process", 4), ""),
        (scoring("process", 2), "workers=4"),
        (scoring("process", 1, mergeable=False), ""),
        (scoring("process", 1, False, "torchmetrics.collections.MetricCollection"), ""),
    ],
)
def test_the_remedy_for_a_backlog_is_one_that_the_user_can_apply(pool, fix):
    (backlog,) = run(each=[MODEL], **workers(NATIVE, 3) | {"scoring": pool}).findings
    assert (backlog.fix, backlog.evidence["waited_for_room"]) == (fix, 3)


@pytest.mark.parametrize(("load", "threads"), [(WAITS, 4), (NATIVE, 1), (ALL_CORES, 4)])
def test_other_processes_are_not_blamed_if_the_model_waits_has_one_thread_or_all_cores(
    load, threads
):
    assert run(each=[("predict", 0.1, load)], threads=threads, queued=1.5).findings == []


@pytest.mark.parametrize("load", [WAITS, NATIVE])
def test_a_loader_that_waits_gets_workers_without_free_cores(load):
    record = record_of(run(each=[("data", 0.1, load), ("predict", 0.01, NATIVE)]))
    [starved] = Profile(replace(record, machine=Machine("cpu", 2, 2))).findings
    assert ("num_workers=4" in starved.fix) == (load == WAITS)


def test_without_a_forecast_prefetching_is_not_ruled_out():
    (starved,) = run(each=[("data", 0.1, WAITS), MODEL], scoring=scoring("thread", 2)).findings
    assert "evalkit.prefetch(loader)" in starved.message
    assert starved.evidence == {"prefetch_gain": None}


@pytest.mark.parametrize(
    ("phase", "remedy"), [("accumulate", "Background metrics"), ("data", "Prefetching")]
)
@pytest.mark.parametrize(
    ("source", "hits", "said"),
    [("sampled", 0, False), ("sampled", 2, False), ("sampled", 3, True), ("explicit", 1, True)],
)
def test_stray_samples_of_a_phase_do_not_rule_out_its_remedy(phase, remedy, source, hits, said):
    profile = run(each=[MODEL], after=[(f"{phase}//{source}", 0.005, PYTHON)] * hits + [MODEL])
    assert (f"{remedy} would save" in str(profile)) == said


def repeating(kind, phase, seconds):
    """One line takes a second of set-up, and `seconds` of `phase`."""
    profile = run(
        before=[("scorer-init", 1, PYTHON), (phase, seconds, PYTHON)],
        each=[MODEL],
        frames=(Frame("a.py", 9, "main", "load()"), Frame("a.py", 2, "load", "parse(path)")),
        samples=(Sample((0, 1), "scorer-init", 1), Sample((0, 1), phase, seconds)),
        repeats=(Repeats(kind, (0, 1), "words", 4, 3),),
    )
    return [(it.line, it.seconds) for it in profile.findings if it.kind.startswith("repeated")]


@pytest.mark.parametrize("kind", ["file", "object"])
def test_a_repeat_is_found_by_what_its_line_mostly_does(kind):
    for aside in [("profiler", 0.01), ("profiler", 0.5), ("imports", 5), ("training", 0.01)]:
        assert repeating(kind, *aside) == [(2, approx(0.75))], aside
    assert repeating(kind, "data", 0.01) == [(2, approx(0.75))]
    assert repeating(kind, "training", 1) == []


@pytest.mark.parametrize("aside", ["profiler", "imports"])
def test_a_sample_of_the_profiler_or_an_import_does_not_move_the_blame(aside):
    frames = [("main", 8, "load()"), ("main", 9, "model(x)"), ("load", 2, "parse(path)")]
    profile = run(
        each=[MODEL],
        frames=tuple(Frame("a.py", line, function, source) for function, line, source in frames),
        samples=(
            Sample((0, 2), "scorer-init", 1),
            Sample((1,), "predict", 0.5),
            Sample((0, 2), aside, 0.01),
        ),
    )
    assert profile.hotspots().source[0] == "load()"


def test_findings_are_ranked_and_point_to_the_next_step():
    each, names = [("data", 0.1, WAITS), MODEL], {"loader": "dev"}
    profile = run(before=[("scorer-init", 1, PYTHON)], each=each, variables=names)
    assert [(it.kind, it.seconds) for it in profile.findings] == [
        ("starved", approx(2)),
        ("setup", 1),
    ]
    assert profile.findings[0].fix == "import evalkit\ndev = evalkit.prefetch(dev)"


@pytest.mark.parametrize(
    ("model", "metric", "mergeable", "thread", "process"),
    [
        (WAITS, NATIVE, True, 2.3, 2.4),  # hidden behind the model, but for the last call
        (WAITS, PYTHON, True, 6.7, 2.4),  # threads take turns at the GIL, which costs a tenth
        (WAITS, NATIVE, False, 6.1, 6.1),  # one owner
        (ALL_CORES, NATIVE, True, 3.8, 3.9),  # 14 core-seconds on 4 shared cores
    ],
)
def test_the_forecast_follows_the_busiest_resource(model, metric, mergeable, thread, process):
    each = [("predict", 0.1, model), ("accumulate/m", 0.3, metric)]
    forecast = run(each=each, scoring=scoring(mergeable=mergeable)).forecast()
    assert forecast == approx(
        {"serial": 8, "thread": thread, "process": process, "prefetch": 8}, rel=0.04
    )


def test_the_forecast_minds_workers_cores_and_hand_over():
    each = [("predict", 0.01, WAITS), ("accumulate/m", 0.4, NATIVE)]
    profile = run(each=each, scoring=scoring())
    assert profile.forecast(workers=2)["thread"] == approx(4, rel=0.02)
    assert profile.forecast(workers=20)["thread"] == approx(2, rel=0.03)
    assert profile.forecast(workers=20, cores=64)["thread"] == approx(0.62, rel=0.05)
    heavy = run(each=[MODEL, ("accumulate/m", 0.03, NATIVE)], scoring=scoring(nbytes=10**9))
    assert heavy.forecast()["process"] > heavy.wall
    assert "stay serial" in heavy.verdict


def test_the_members_of_one_metric_share_its_worker():
    each = [MODEL, ("accumulate/m.a", 0.2, NATIVE), ("accumulate/m.b", 0.2, NATIVE)]
    profile = run(each=each, scoring=scoring(mergeable=False))
    assert profile.forecast()["thread"] == approx(8.1, rel=0.01)


@pytest.mark.parametrize(("name", "process"), [("(copies)", 2.4), ("(packing)", 8.1)])
def test_copies_move_to_the_workers_and_packing_stays(name, process):
    each = [MODEL, (f"accumulate/{name}", 0.3, PYTHON), ("accumulate/m", 0.001, PYTHON)]
    profile = run(each=each, scoring=scoring())
    assert profile.forecast()["process"] == approx(process, rel=0.03)
    assert profile.verdict.startswith("Copying the batches for the metrics takes 6.00 s.")


@pytest.mark.parametrize("metrics", [1, 3])
def test_sharing_a_copy_is_suggested_only_for_several_metrics(metrics):
    profile = run(each=[MODEL, *[("accumulate/(copies)", 0.1, PYTHON)] * metrics])
    (finding,) = profile.findings
    assert finding.seconds == approx(2 * metrics) and bool(finding.fix) == (metrics > 1)


def test_a_scripts_workers_are_forecast_to_import_again():
    each = [MODEL, ("accumulate/m", 0.1, PYTHON)]
    warm, cold = (run(before=[("imports", s, PYTHON)], each=each).forecast() for s in (0, 5))
    assert cold["process"] - warm["process"] == approx(10)


def test_only_a_serial_run_has_a_forecast():
    with pytest.raises(InputError, match="serial run"):
        CASES["backlog"](True).forecast()


def test_a_diff_of_different_amounts_of_data_goes_by_batch():
    fixed = {"before": [("scorer-init", 3, PYTHON)], "after": [("compute", 1, PYTHON)]}
    short, long = run(each=[MODEL], **fixed), run(each=[MODEL], times=40, **fixed)
    assert short.diff(long).regressions(5) == long.diff(short).regressions(5) == []
    diff = long.diff(run(each=[("predict", 0.15, WAITS)], **fixed))  # quicker, but only in all
    assert diff.regressions(10) == ["predict", "(wall)"]
    assert "The first had 40 batches, and the second 20 batches." in diff.verdict
    assert diff.table.loc["predict"].tolist() == approx([4, 3, -1, 0.1, 0.15])


def test_the_verdict_the_colour_and_best_agree(clock):
    def compared(seconds):
        ways = {"serial": 0.2, "thread": seconds}
        comparison = evalkit.compare(
            {k: lambda it=it: clock.pass_(it) or 1 for k, it in ways.items()}
        )
        rows = comparison._page().tables[0].rows
        green = [row[0] for row in rows if row[2].colour == colour("accumulate")]
        return comparison.best, green, "stay serial" in comparison.verdict

    assert compared(0.193) == ("serial", ["serial"], True)
    assert compared(0.1) == ("thread", ["thread"], False)


def test_a_diff_goes_by_sample_where_samples_are_known():
    def profile(samples, batch_size):
        loader = DataLoader(TensorDataset(*torch.zeros(2, samples, 1)), batch_size)
        return evalkit.evaluate(
            torch.nn.Identity(), loader, {"m": evalkit.metrics.Mean(torch.add)}
        ).profile

    rebatched, larger = (profile(16, 2).diff(it) for it in (profile(16, 4), profile(32, 4)))
    assert "16 samples in 8 batches, and the second 16 samples in 4 batches" in rebatched.verdict
    assert list(rebatched.table) == ["before", "after", "change"]
    assert "For each sample" in larger.verdict and "after_per_sample" in larger.table


def test_a_metric_timed_once_after_the_loop_is_not_one_batch():
    model = torch.nn.Linear(1, 1).eval()
    with evalkit.profiling() as profile, torch.no_grad():
        outputs = [model(batch) for batch in DataLoader(torch.zeros(16, 1), 2)]
        with evalkit.timed.accumulate:
            torch.cat(outputs).mean()
    assert profile.summary().calls["data"] == 8


def test_a_diff_goes_phase_by_phase_and_ignores_noise():
    before = run(each=[MODEL, ("truth", 0.0001, PYTHON), ("accumulate/m", 0.05, NATIVE)])
    after = run(each=[MODEL, ("truth", 0.0003, PYTHON), ("accumulate/m", 0.06, NATIVE)])
    diff = before.diff(after)
    assert diff.table.change.to_dict()["accumulate"] == approx(0.2)
    assert (diff.regressions(10), diff.regressions(25), after.diff(before).regressions(0)) == (
        ["accumulate"],
        [],
        [],
    )
    assert "The largest change is in accumulate, by +0.20 s" in str(diff)


def test_a_line_never_takes_longer_than_the_wait_that_it_is_part_of():
    profile = run(
        before=[("data/start-up", 1, WAITS)],
        each=[("data", 0.1, WAITS), MODEL],
        frames=(Frame("a.py", 1, "main", "load()"),),
        samples=(Sample((0,), "data", 3.0),),
    )
    (starved,) = (it for it in profile.findings if it.kind == "starved")
    assert "waits 2.00 s for data. Of that, a.py:1 `load()` takes 2.00 s." in starved.message
