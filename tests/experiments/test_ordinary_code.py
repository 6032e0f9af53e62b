"""Models and loaders in the forms that people have them, and one model with two callers."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Total, numbered
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import evalkit
from evalkit import InputError, evaluate, prefetch, profiling, shard, timed
from evalkit.metrics import PerBatch

INPUTS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
OUTPUTS = {"outputs": PerBatch(lambda output, _: output, torch.cat)}


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))


def exported(model):
    return torch.export.export(model, (INPUTS,)).module()


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, INPUTS),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "optimised": lambda model: torch.jit.optimize_for_inference(torch.jit.script(model)),
    "frozen part": lambda model: nn.Sequential(torch.jit.freeze(torch.jit.script(model))),
    "traced function": lambda _: torch.jit.trace(torch.relu, INPUTS),
    "fx": torch.fx.symbolic_trace,
    "exported": exported,
    "exported part": lambda model: nn.Sequential(exported(model), nn.Dropout()),
    "unflattened": lambda model: torch.export.unflatten(torch.export.export(model, (INPUTS,))),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled in place": lambda model: model.compile(backend="eager") or model,
    "quantised": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    "data parallel": nn.DataParallel,
    "parametrised": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_works(form, recwarn):
    model = FORMS[form](network().eval())
    reference = model[0] if form == "exported part" else model
    with torch.no_grad():
        expected = reference(INPUTS)
        with profiling() as profile:
            model(INPUTS)
    assert profile.seconds["predict"] > 0 or form == "traced function"
    for options in ({}, {"devices": ["cpu"]}):
        if options and form == "unflattened":  # torch cannot pickle it
            with pytest.raises(InputError, match=r"evalkit\.launch\(\)"):
                evaluate(model, [(INPUTS, 0)], OUTPUTS, **options)
            continue
        result = evaluate(model, [(INPUTS, 0)], OUTPUTS, **options)
        torch.testing.assert_close(result.metrics["outputs"], expected)
    assert not [it for it in recwarn if it.category is evalkit.EvalkitWarning]


def test_an_exported_model_still_checks_its_inputs_on_a_rank():
    with pytest.raises(evalkit.BackgroundError, match=r"Guard failed|to be equal"):
        evaluate(exported(network().eval()), [(INPUTS[:2], 0)], OUTPUTS, devices=["cpu"])


def held_at(event, reached):
    """Batches that stop after the first, until `event`."""
    yield INPUTS, 0
    reached.set()
    assert event.wait(60)
    yield INPUTS, 0


@pytest.mark.parametrize("first_ends_first", [True, False])
@pytest.mark.parametrize("second", ["same", "part", "larger"])
def test_two_calls_may_overlap_on_one_model(second, first_ends_first):
    model = network()
    other = {"same": model, "part": model[:3], "larger": nn.Sequential(model, nn.Dropout())}[second]
    before, copies = copy.deepcopy(model.state_dict()), [copy.deepcopy(it) for it in (model, other)]
    calls = []
    with ThreadPoolExecutor(2) as threads:
        for subject in (model, other):
            go, reached = threading.Event(), threading.Event()
            calls.append((go, threads.submit(evaluate, subject, held_at(go, reached), OUTPUTS)))
            assert reached.wait(60)
        for go, call in calls if first_ends_first else calls[::-1]:
            go.set()
            call.result()
    for (_, call), twin in zip(calls, copies, strict=True):
        assert torch.equal(call.result().metrics["outputs"], twin.eval()(INPUTS).repeat(2, 1))
    assert all(module.training for module in (*model.modules(), *other.modules()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_call_on_a_thread_leaves_the_main_threads_random_numbers_alone():
    def draw():
        return torch.rand(()).item(), random.random()

    torch.manual_seed(0), random.seed(0)
    expected = [draw(), draw()]
    torch.manual_seed(0), random.seed(0)
    go, reached = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(evaluate, abs, held_at(go, reached), OUTPUTS)
        assert reached.wait(60)
        first = draw()
        go.set()
        call.result()
    assert [first, draw()] == expected


@pytest.mark.parametrize("predict", [None, lambda model, batch: model(batch[0])])
def test_a_model_that_is_put_in_train_mode_meanwhile_is_refused(predict):
    def batches():
        yield INPUTS, 0
        model.train()
        yield INPUTS, 0

    with pytest.raises(InputError, match="deepcopy"):
        evaluate(model := network(), batches(), OUTPUTS, predict=predict)
    evaluate(model, [(INPUTS, 0)] * 2, OUTPUTS, predict=lambda it, batch: it.train()(batch[0]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [TypeError(), NotImplementedError(), RuntimeError(), 0, 2, 99])
@pytest.mark.parametrize("options", [{"progress": True}, {"prefetch": 1}, {"devices": ["cpu"] * 2}])
def test_nothing_is_assumed_about_len(length, options):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(numbered(5))

        def __len__(self):
            if isinstance(length, Exception):
                raise length
            return length

    class Sampler(Stream):
        def __iter__(self):
            return iter(range(5))

    for batches in (Stream(), prefetch(Stream()), DataLoader(numbered(5), sampler=Sampler())):
        assert evaluate(abs, batches, {"m": Total()}, **options).metrics == {"m": 10}


@pytest.mark.parametrize("wrap", [lambda it: it, prefetch, shard, timed.batches])
def test_a_loader_whose_workers_are_running_can_go_to_ranks(wrap):
    loader = wrap(DataLoader(numbered(5), num_workers=1, persistent_workers=True))
    assert len(list(loader)) == 5
    assert evaluate(abs, loader, {"m": Total()}, devices=["cpu"] * 2).metrics == {"m": 10}
    assert len(list(loader)) == 5


@pytest.mark.parametrize("wrap", [prefetch, shard, timed.batches, lambda it: prefetch(shard(it))])
def test_a_loaders_attributes_pass_through(wrap):
    from lightning.pytorch.utilities import CombinedLoader

    loader = DataLoader(numbered(4), 2, num_workers=1, persistent_workers=True)
    loader._their_own = 1
    wrapped = wrap(loader)
    assert (wrapped.dataset, wrapped.batch_size, wrapped._their_own) == (loader.dataset, 2, 1)
    wrapped._their_own, wrapped.new = 2, 3
    assert (loader._their_own, wrapped.new, hasattr(wrapped, "missing")) == (2, 3, False)
    for _ in range(2):  # Lightning shuts the workers down, through a private attribute
        assert len(list(wrapped)) == 2 and wrapped._iterator is not None
        CombinedLoader(wrapped).reset()
        assert wrapped._iterator is None


def test_timings_among_the_scores_are_not_compared(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, inputs, labels):
            logits = super().forward(inputs)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def trainer(model, size):
        arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=size, use_cpu=True)
        return Trainer(model, arguments, eval_dataset=[{"inputs": x, "labels": 0} for x in INPUTS])

    model = Model(3, 2)
    trainers = {"a": trainer(model, 1), "b": trainer(model, 2), "c": trainer(Model(3, 2), 2)}
    comparison = evalkit.compare({name: it.evaluate for name, it in trainers.items()}, repeats=1)
    assert comparison.table.agrees.tolist() == [True, True, False]
    assert "eval_loss" in comparison.table.note["c"]
    assert "eval_samples_per_second" in str(comparison)
    with pytest.raises(InputError, match="no score"):
        evalkit.compare({"a": lambda: {"eval_runtime": 1.0, "epoch": 1}})
    scores = evalkit.compare({"a": lambda: {"mae_time": 1.0}, "b": lambda: {"mae_time": 2.0}})
    assert not scores.table.agrees["b"]
