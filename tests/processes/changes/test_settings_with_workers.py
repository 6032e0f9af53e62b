"""`Settings` under workers and ranks, and with the real compiler."""

import functools

import pytest
import torch
from helpers import STRATEGIES, python, script
from sequences import batches_of, flat, length, padded, sequences
from torch.utils import data
from torch.utils.data import DataLoader

import evalkit
from evalkit import EvalkitWarning


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": it} for it in (*STRATEGIES, "auto")),
        {"devices": ["cpu"] * 2},
        {"prefetch": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("wrap", [lambda it: it, evalkit.prefetch, evalkit.shard])
def test_every_strategy_and_ranks_get_the_same_batches(options, wrap):
    loader = DataLoader(sequences(13), 4, collate_fn=padded)
    settings = {"batch_size": 3, "sort_by": length, "precision": "bf16", "loader_workers": 1}
    assert batches_of(wrap(loader), settings, **options) == batches_of(loader, settings)


def test_a_distributed_sampler_pads_nothing_after_rebatching():
    def on_rank(rank):
        dataset = sequences(13)
        loader = DataLoader(dataset, 4, collate_fn=padded, sampler=data.DistributedSampler(dataset))
        with pytest.warns(EvalkitWarning, match="DistributedSampler"):
            return batches_of(loader, {"batch_size": 3, "sort_by": length}, distributed=True)

    first, second = evalkit.launch(on_rank, devices=["cpu"] * 2)
    assert first == second and sorted(flat(first)) == list(range(13))
    assert list(map(len, first)) == [3, 3, 3, 3, 1]


class Workers(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 0, getattr(data.get_worker_info(), "num_workers", 0)


@pytest.mark.parametrize(("given", "wanted"), [(0, 2), (1, 0)])
def test_loader_workers(given, wanted):
    loader = DataLoader(Workers(), 2, num_workers=given, persistent_workers=bool(given))
    assert flat(batches_of(loader, {"loader_workers": wanted})) == [wanted] * 4
    assert loader.num_workers == given


def test_the_compiler_gets_the_forward(monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, model, batches = [], torch.nn.Linear(2, 1), [(torch.ones(3, 2), torch.ones(3, 1))]
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    run = functools.partial(
        evalkit.evaluate, model, batches, {"m": evalkit.metrics.Mean(torch.sub)}
    )
    assert run(settings=evalkit.Settings(compile=True)).metrics == run().metrics and graphs


@pytest.mark.parametrize(
    ("guard", "says"), [("True", "run this script"), ("__name__ == '__main__'", "[0, 1]")]
)
def test_spawned_workers_do_not_run_a_script_again(guard, says, tmp_path):
    source = f"""
        import multiprocessing, torch, evalkit
        if {guard}:
            print("started")
            multiprocessing.set_start_method("spawn")
            loader = torch.utils.data.DataLoader(range(2), 2)
            print(next(iter(evalkit.Settings(loader_workers=1).rebuild(loader))))
    """
    run = python(script(tmp_path, source))
    assert run.stdout.count("started") == 1 and says in run.stdout + run.stderr
