"""Each score belongs to its step, training is not touched, and nothing hangs or leaks."""

import copy
import gc
import io
import os
import pickle
import random
import threading
import time

import psutil
import pytest
import torch
from helpers import BIG, Ordered, Total, eventually, is_gone, python, script, workers_alive
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import evalkit
from evalkit import BackgroundError, EvalkitWarning, InputError, evaluate
from evalkit.batches import arena
from evalkit.metrics import Mean
from evalkit.validator.driver import Driver
from evalkit.validator.late_scores import LateScores
from evalkit.validator.validator import task_of
from evalkit.workers import pickling
from evalkit.workers.threads import Signal

LOSS = {"loss": Mean(nn.functional.mse_loss)}
ONE = [(torch.ones(1, 1), 0)]


def validating(*job, **options):
    return evalkit.BackgroundValidator(*job, threads=1, **options)


def data(count=24):
    return TensorDataset(*torch.rand(2, count, 4, generator=torch.Generator().manual_seed(0)))


class Net(nn.Sequential):
    """With tied weights, statistics, dropout, and a plain number that training changes."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
        self[3].weight, self.temperature = self[0].weight, 1.0
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        return super().forward(inputs) / self.temperature + self.offset


def train(model, after_step, steps=6):
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    net = next(it for it in model.modules() if isinstance(it, Net))
    for step in range(steps):
        optimiser.zero_grad()
        model(torch.rand(8, 4)).square().mean().backward()
        optimiser.step()
        net.temperature, net.offset = net.temperature + 0.5, net.offset + 0.1
        after_step(step)


def same(first, second):
    return list(first) == list(second) and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("kind", ["plain", "compiled", "ema"])
def test_each_score_and_its_weights_are_those_of_its_step(kind):
    net = Net()
    model = torch.compile(net, backend="eager") if kind == "compiled" else net
    ema = torch.optim.swa_utils.AveragedModel(net).requires_grad_(False)
    scored = ema if kind == "ema" else model
    # The order of a shuffled loader shows in the second metric.
    loader = DataLoader(data(), 5, shuffle=True)
    metrics = {**LOSS, "order": evalkit.metrics.PerBatch(lambda _, it: it[0, 0].item(), list)}
    expected, results = [], []

    def after_step(step):
        ema.update_parameters(net)
        validator.submit(step)
        expected.append((evaluate(scored, loader, metrics), copy.deepcopy(scored.state_dict())))
        results.extend(validator.finished())

    with validating(scored, loader, metrics, max_pending=2) as validator:
        train(model, after_step, 12)
    results += validator.finished()
    assert [it.step for it in results] == list(range(12))
    for result, (serial, state) in zip(results, expected, strict=True):
        assert result.metrics == {**serial.metrics, "loss": approx(serial.metrics["loss"], 1e-6)}
        assert same(result.weights, state) and result.samples == 24
    torch.save(results[3].weights, file := io.BytesIO())
    assert file.tell() < 20_000 and repr(results[3]).startswith("step 3: loss=")
    scored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert same(pickle.loads(pickle.dumps(results[4])).weights, expected[4][1])


def test_training_is_bit_for_bit_the_same():
    def trained(validates):
        random.seed(0), torch.manual_seed(0)
        model = Net()
        model[1].eval()
        loader = DataLoader(data(), 5, shuffle=True)
        with validating(model, loader, LOSS) as validator:
            train(model, validator.submit if validates else abs)
        modes = [it.training for it in model.modules()]
        return model.state_dict(), (modes, random.random(), torch.rand(1), torch.get_num_threads())

    (first, before), (second, after) = trained(False), trained(True)
    assert same(first, second) and before == after


def scalar():
    return nn.Linear(1, 1, bias=False)


def submit(validator, model, step):
    nn.init.constant_(model.weight, step)
    return validator.submit(step)


def test_a_full_validator_skips_and_says_so(gate):
    model = scalar()
    with validating(model, ONE, {"m": Ordered(gate)}, max_pending=2, when_full="skip") as validator:
        assert submit(validator, model, 1) and submit(validator, model, 2)
        for step in (3, 4):
            with pytest.warns(EvalkitWarning, match=f"Step {step} is not validated"):
                assert not submit(validator, model, step)
        assert validator.finished() == []
        gate.open()
    assert [it.metrics["m"] for it in validator.wait()] == [[1], [2]]
    assert validator.skipped == [3, 4]
    with pytest.raises(InputError, match="closed"):
        validator.submit(5)


def test_a_full_validator_waits(gate):
    model = scalar()
    with validating(model, ONE, {"m": Ordered(gate)}, max_pending=1) as validator:
        submit(validator, model, 1)
        second = threading.Thread(target=submit, args=(validator, model, 2))
        second.start()
        assert gate.reached() and second.is_alive()
        gate.open()
        second.join()
        assert [it.metrics["m"] for it in validator.wait()] == [[1], [2]]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.zeros(40 * BIG), requires_grad=False)
        self.adapter = nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.base.sum() + self.adapter.sum()


def test_a_frozen_base_is_copied_once_and_any_write_to_it_is_seen(monkeypatch):
    copied, put = [], arena.Arena.put
    monkeypatch.setattr(arena.Arena, "put", lambda *it: copied.append(it[1].nbytes) or put(*it))
    model = Adapted()
    with validating(model, ONE, {"m": Ordered()}) as validator:
        for step in range(4):
            model.adapter.data += 1
            model.base.data[12345] += 100 * (step == 3)
            validator.submit(step)
    results = validator.wait()
    assert [it.metrics["m"] for it in results] == [[3], [6], [9], [112]]
    assert [it.weights["base"].sum() for it in results] == [0, 0, 0, 100]
    assert [it for it in copied if it > BIG] == [model.base.nbytes] * 2


def test_the_weights_are_not_in_the_pickle(monkeypatch):
    sizes, for_child = [], pickling.for_child

    def measured(*args, **kwargs):
        sizes.append(len((pickled := for_child(*args, **kwargs)).data))
        return pickled

    monkeypatch.setattr(pickling, "for_child", measured)
    with validating(Adapted(), ONE, {"m": Ordered()}) as validator:
        validator.submit(0)
    assert 0 < max(sizes) < 100_000


def test_a_model_may_change_its_shape():
    model = nn.Sequential(scalar())
    with validating(model, ONE, {"m": Ordered()}) as validator:
        submit(validator, model[0], 2)
        model.append(scalar())
        submit(validator, model[1], 3)
    got = [(it.metrics["m"], len(it.weights)) for it in validator.wait()]
    assert got == [([2], 1), ([6], 2)]


def test_memory_and_descriptors_stay_flat(descriptors):
    model, process, held = nn.Linear(1, 2_000_000, bias=False), psutil.Process(), {}
    with validating(model, ONE, {"m": Ordered()}) as validator:
        for step in range(60):
            submit(validator, model, step)
            assert all(it.metrics["m"] == [it.step] for it in validator.finished())
            held[step] = process.memory_info().rss, descriptors()
    assert held[59][0] - held[10][0] < 3 * model.weight.nbytes and held[59][1] == held[10][1]


def test_results_that_are_not_read_get_a_warning():
    model = scalar()
    with pytest.warns(EvalkitWarning, match="have not been read"):
        with validating(model, ONE, {"m": Total()}) as validator:
            for step in range(16):
                submit(validator, model, step)


def test_without_shared_memory_it_takes_a_slower_route(monkeypatch):
    def refuse(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(arena.Arena, "__init__", refuse)
    model = nn.Linear(1, BIG, bias=False)
    with validating(model, ONE, {"m": Ordered()}) as validator:
        with pytest.warns(EvalkitWarning, match="slower route"):
            submit(validator, model, 4)
        submit(validator, model, 5)
    got = [(it.metrics["m"], it.weights["weight"][-1]) for it in validator.wait()]
    assert got == [([4], 4), ([5], 5)]


def harm(how):
    def hook(output):
        if int(output) == 2:
            {"raise": lambda: 1 / 0, "exit": lambda: os._exit(0), "kill": kill}[how]()

    def kill():
        os.kill(os.getpid(), 9)

    return hook


@pytest.mark.parametrize(
    ("how", "cause"),
    [("raise", "ZeroDivisionError"), ("exit", "exited with code 0"), ("kill", "SIGKILL")],
)
def test_a_failure_comes_with_its_step_and_the_rest_go_on(how, cause):
    model = scalar()
    with validating(model, ONE, {"m": Total(harm(how))}, max_pending=3) as validator:
        for step in (1, 2, 3):
            submit(validator, model, step)
        with pytest.raises(BackgroundError, match=f"(?s)step 2 failed.*{cause}") as raised:
            validator.wait()
        assert isinstance(raised.value.__cause__, ZeroDivisionError) == (how == "raise")
        assert [it.metrics["m"] for it in validator.finished()] == [1, 3]


def test_a_failure_is_not_lost_at_the_end_and_training_s_own_error_wins():
    model, metrics = scalar(), {"m": Total(harm("raise"))}
    with pytest.raises(BackgroundError, match="step 2"), validating(model, ONE, metrics) as first:
        submit(first, model, 2)
    with pytest.raises(KeyError) as raised, validating(model, ONE, metrics) as second:
        submit(second, model, 2)
        assert eventually(lambda: second._local.unreported())
        raise KeyError
    assert "step 2" in raised.value.__notes__[0]


def test_an_error_in_training_does_not_wait_for_the_validator(gate):
    with pytest.raises(KeyboardInterrupt), validating(scalar(), ONE, {"m": Ordered(gate)}) as it:
        it.submit(0)
        assert gate.reached()
        raise KeyboardInterrupt
    assert eventually(lambda: not workers_alive(), 5)


def test_a_dropped_validator_ends():
    validating(scalar(), ONE, {"m": Total()}).submit(0)
    gc.collect()
    assert eventually(lambda: not workers_alive(), 5)


def test_nothing_outlives_a_killed_owner(tmp_path):
    source = """
        import os, psutil, time, torch, evalkit
        class Stuck(torch.nn.Linear):
            def forward(self, inputs):
                print("busy", flush=True)
                time.sleep(600)
        loader = torch.utils.data.DataLoader([(0, 0)] * 9, num_workers=1)
        metrics = {"m": evalkit.metrics.Mean(abs)}
        validator = evalkit.BackgroundValidator(Stuck(1, 1), loader, metrics, threads=1)
        validator.submit(0)
        while len(children := psutil.Process().children(recursive=True)) < 3:
            time.sleep(0.05)
        print(*(it.pid for it in children), flush=True)
        os.kill(os.getpid(), 9)
    """
    pids = list(map(int, python(script(tmp_path, source)).stdout.split()))

    def has_ended(pid):
        try:
            return is_gone(psutil.Process(pid))
        except psutil.NoSuchProcess:
            return True

    assert len(pids) == 3 and eventually(lambda: all(map(has_ended, pids)), 5)


def test_it_takes_evaluates_options_and_the_callers_autocast():
    model, loader = Net(), DataLoader(data(), 5)
    options = {"settings": evalkit.Settings(batch_size=7), "strategy": "thread", "prefetch": 1}
    options["predict"] = lambda model, batch: model(batch[0]).float() * 2
    with validating(model, loader, LOSS, **options) as validator:
        with torch.autocast("cpu", torch.bfloat16):
            validator.submit("last")
            serial = evaluate(model, loader, LOSS, **options)
    (result,) = validator.wait()
    assert (result.step, result.batches, result.metrics) == ("last", 4, approx(serial.metrics))


def test_it_says_when_training_leaves_no_core(monkeypatch):
    monkeypatch.setattr("evalkit.validator.validator.usable_cores", lambda: 2)
    with pytest.warns(EvalkitWarning, match=r"torch.set_num_threads\(1\)"):
        evalkit.BackgroundValidator(scalar(), ONE, {"m": Total()}).close()


def test_under_ddp_every_rank_learns_of_a_result_at_the_same_step():
    def on_rank(rank):
        model = nn.parallel.DistributedDataParallel(Net())
        loader = DataLoader(dataset := data(13), 4, sampler=DistributedSampler(dataset))
        heard = []

        def after_step(step):
            if step % 4 == 0:
                validator.submit(step)
            time.sleep(0.02 * rank.index)
            heard.extend((step, it.step, it.metrics, it.samples) for it in validator.finished())

        with validating(model, loader, LOSS, max_pending=1, distributed=True) as validator:
            train(model, after_step, 13)
            (last,) = validator.wait()[-1:]
        serial = evaluate(model.module, DataLoader(dataset, 4), LOSS).metrics
        assert rank.index or (
            last.metrics == approx(serial) and same(last.weights, model.state_dict())
        )
        return heard, last.weights is None

    with pytest.warns(EvalkitWarning, match="DistributedSampler"):
        (first, bare), (second, other_is_bare) = evalkit.launch(on_rank, devices=["cpu"] * 2)
    assert first == second and [it[1::2] for it in first] == [(0, 13), (4, 13), (8, 13)]
    assert (bare, other_is_bare) == (False, True)


def test_under_ddp_every_rank_gets_the_failure():
    def on_rank(rank):
        model = scalar()
        with pytest.raises(BackgroundError, match="step 2 failed"):
            with validating(model, ONE, {"m": Total(harm("raise"))}, distributed=True) as validator:
                submit(validator, model, 2)
        return True

    assert evalkit.launch(on_rank, devices=["cpu"] * 2) == [True, True]


class Sleepy(nn.Linear):
    def forward(self, inputs):
        time.sleep(0.05)
        return super().forward(inputs)


@pytest.mark.filterwarnings("ignore:Training has a thread")
def test_the_finding_and_then_the_lane():
    model, loader = Sleepy(4, 4), DataLoader(data(), 4)

    def run(validate, finish=list):
        with evalkit.profiling() as profile:
            for step in range(28):
                model(torch.ones(4)).sum().backward()
                if step % 7 == 6:
                    validate(step)
            finish()
        return profile

    profile = run(lambda _: evaluate(model, loader, LOSS))
    (finding,) = (it for it in profile.findings if it.kind == "training-waits")
    assert finding.evidence["forecast"] == approx(1.4 + 0.3, rel=0.15)
    assert "Use evalkit.BackgroundValidator." in finding.message
    with evalkit.BackgroundValidator(model, loader, LOSS) as validator:
        profile = run(validator.submit, validator.wait)
    lane = profile.spans().query("lane == 'validator' and phase == 'predict'")
    assert len(lane) == 24 and "training-waits" not in [it.kind for it in profile.findings]


@pytest.mark.parametrize(
    ("options", "free", "taken"),
    [({}, 1 << 40, 5), ({}, 0, 1), ({"max_pending": 2}, 1 << 40, 2)],
    ids=["by default", "without memory", "with a bound"],
)
def test_training_gets_a_head_start_on_the_process(monkeypatch, options, free, taken):
    """The process becomes ready only once training waits for it."""
    waits, ready_child, before = threading.Event(), Driver._ready_child, []

    def when_training_waits(driver):
        assert waits.wait(60)
        return ready_child(driver)

    def wait(timeout):
        before.append(driver.pending)
        waits.set()
        return Signal.wait(driver.progress, timeout)

    monkeypatch.setattr(Driver, "_ready_child", when_training_waits)
    monkeypatch.setattr("evalkit.validator.local.free_memory", lambda: free)
    model = nn.Linear(1, 1, bias=False)
    with validating(model, ONE, {"m": Total()}, **options) as validator:
        driver = validator._local._driver
        driver.progress.wait = wait
        for step in range(8):
            nn.init.constant_(model.weight, step)
            validator.submit(step)
        assert [it.metrics["m"] for it in validator.wait()] == list(range(8))
    assert before[0] == taken and "8 validations" in repr(validator)


def test_the_head_start_ends_if_validation_sets_the_pace(monkeypatch):
    """A validation ends only while training waits for one."""
    turns, outcome, pending = threading.Semaphore(0), Driver._outcome, []

    def wait(timeout):
        turns.release()
        assert Signal.wait(driver.progress, 60)

    monkeypatch.setattr(
        Driver, "_outcome", lambda *job: turns.acquire(timeout=60) and outcome(*job)
    )
    with validating(scalar(), ONE, {"m": Total()}) as validator:
        driver = validator._local._driver
        assert eventually(lambda: driver.is_ready)
        driver.progress.wait = wait
        validator.submit(0)
        validator._local._early = 4  # as after a slow start
        for step in range(1, 10):
            validator.submit(step)
            pending.append(driver.pending)
            validator.finished()
    assert pending == [2, 3, 4, 5, 4, 3, 2, 1, 1]


@pytest.mark.parametrize(("hidden", "is_said"), [(0.0, True), (1e6, False)])
def test_a_frameworks_validator_says_at_the_end_why_it_could_not_win(hidden, is_said, caplog):
    with LateScores(lambda: task_of(scalar(), ONE, {"m": Total()}), {"threads": 1}) as late:
        late.take(0, 0)
        late.wait()
        late._local.tally.validating += hidden  # as if training had gone on for so long
    late.close()
    assert caplog.text.count("Training paused for") == is_said


def test_a_submit_that_raises_an_earlier_failure_says_that_it_took_nothing():
    model = scalar()
    with validating(model, ONE, {"m": Total(lambda it: 1 / int(it))}, max_pending=1) as validator:
        submit(validator, model, 0)
        with pytest.raises(BackgroundError, match="Step 1 was not taken, so submit it again"):
            submit(validator, model, 1)
        submit(validator, model, 1)
        assert [it.step for it in validator.wait()] == [1]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells")
def test_the_report_says_that_no_core_was_free(tmp_path):
    source = """
        import os, torch, evalkit
        from evalkit.workshop.stand_ins import SlowMetric
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        job = torch.nn.Identity(), [(torch.ones(1),) * 2], {"m": SlowMetric(0.3, "python")}
        with evalkit.BackgroundValidator(*job, threads=1) as validator:
            validator.submit(0)
            while not validator.finished():
                sum(range(100_000))  # training
        print(validator)
    """
    done = python(script(tmp_path, source))
    assert "No core was free" in done.stdout, done.stdout + done.stderr
