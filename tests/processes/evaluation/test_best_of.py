import os
import signal

import pytest
import torch
from contests import METRICS, Counting, Hits, contest
from helpers import workers_alive
from torch.utils.data import DataLoader

import evalkit
from evalkit.metrics import Mean

ALL = METRICS | {"hits": Hits(), "loss": Mean(torch.nn.functional.cross_entropy)}


def ranked(monitor, folder, loader=None, **options):
    models, own = contest(600, noise=(0.9, 0.0, 0.2))
    for name, model in models.items():
        torch.save(model.state_dict(), folder / f"{name}.pt")
    files = {name: folder / f"{name}.pt" for name in models}
    loader = loader(own.dataset) if loader else own
    return evalkit.best_of(files, loader, ALL, monitor=monitor, model=Counting(6, 3), **options)


def facts(ranking):
    return {
        (name, key): it
        for name, result in ranking.results.items()
        for key, it in (result.scores | {"samples": result.samples}).items()
    }


@pytest.mark.parametrize("monitor", ["c/f1", "hits", "loss"])
@pytest.mark.parametrize(
    "options", [{"strategy": "process"}, {"devices": ["cpu"] * 2, "progress": True}], ids=str
)
def test_workers_and_ranks_give_the_ranking_of_one_process(tmp_path, monitor, options):
    assert facts(ranked(monitor, tmp_path, **options)) == pytest.approx(
        facts(ranked(monitor, tmp_path))
    )
    assert not workers_alive()


def test_every_rank_of_a_group_gets_the_same_ranking(tmp_path):
    def on_rank(rank):
        (folder := tmp_path / str(rank.index)).mkdir()
        return facts(
            ranked(
                "c/accuracy",
                folder,
                distributed=True,
                groups=lambda batch: batch[0][:, 0].mul(50).long(),
            )
        )

    first, second = evalkit.launch(on_rank, devices=["cpu"] * 2)
    assert first == second and first[0.0, "samples"] == 600 > first[0.9, "samples"]


def test_a_loaders_workers_start_once_for_all_the_rounds(tmp_path):
    def note(_):
        (tmp_path / f"{os.getpid()}.worker").touch()

    ranking = ranked(
        "c/f1", tmp_path, lambda it: DataLoader(it, 50, num_workers=1, worker_init_fn=note)
    )
    assert facts(ranking) == facts(ranked("c/f1", tmp_path))
    started = [int(it.stem) for it in tmp_path.glob("*.worker")]
    assert len(started) == 2 and not any(os.path.exists(f"/proc/{it}") for it in started)


def test_ctrl_c_on_ranks_gives_the_ranking_so_far(tmp_path, seen):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `seen` puts back what was there
    owner, calls = os.getpid(), []

    def predict(model, batch):
        calls.append(len(batch[0]))
        if calls.count(50) == 3 and os.environ["RANK"] == "0":
            os.kill(owner, signal.SIGINT)
            signal.pause()
        return model(batch[0])

    with pytest.warns(evalkit.EvalkitWarning, match="so far"):
        ranking = ranked("c/f1", tmp_path, devices=["cpu"] * 2, predict=predict)
    assert not ranking.complete and ranking.results[0.9].samples and not workers_alive()
