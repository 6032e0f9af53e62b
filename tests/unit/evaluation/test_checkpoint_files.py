import argparse
import collections
import copy
import gc
import pathlib
import weakref

import numpy as np
import pytest
import torch
from contests import METRICS, contest
from safetensors.torch import save_file, save_model
from torch import nn

import evalkit
from evalkit import EvalkitWarning, InputError
from evalkit.evaluation.choosing import checkpoint_files
from evalkit.evaluation.choosing.candidates import Candidates


def prefixed(prefix, state):
    return {prefix + key: it for key, it in state.items()}


class Config(dict):
    pass


EXTRAS = {
    "args": argparse.Namespace(out=pathlib.Path("runs")),
    "best": np.float64(0.5),
    "config": Config(a=np.arange(3)),
    "recent": collections.deque([0.5, 0.4]),
    "counts": collections.defaultdict(list, a=[1]),
    "optimizer": {"state": {0: {"exp_avg": torch.zeros(3, 6)}}},
}
WAYS = {
    "plain.pt": torch.save,
    "old.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "own.safetensors": save_file,
    "nested.tar": lambda state, path: torch.save({"net": state, **EXTRAS}, path),
    "average.pt": lambda state, path: torch.save(
        prefixed("module.", state) | {"n_averaged": torch.tensor(2)}, path
    ),
    "pair.pt": lambda state, path: torch.save((state, 3), path),
    "ddp.pt": lambda state, path: torch.save(prefixed("module._orig_mod.", state), path),
    "lightning.ckpt": lambda state, path: torch.save(
        {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(3)}}, path
    ),
}


def ranked(candidates, model):
    return evalkit.best_of(candidates, contest(300)[1], METRICS, monitor="c/f1", model=model)


@pytest.mark.parametrize("way", WAYS)
def test_files_as_people_save_them(tmp_path, way):
    models, model = contest(300, noise=(1.5, 0.0))[0], nn.Linear(6, 3)
    files, before = {name: tmp_path / f"{name}-{way}" for name in models}, model.weight.clone()
    for name, file in files.items():
        WAYS[way](models[name].state_dict(), file)
    ranking = ranked(sorted(files.values()), model)
    assert ranking.best == str(files[0.0]) and torch.equal(model.weight, before)
    assert ranking.results[ranking.best].scores == ranked(models, None).results[0.0].scores


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_nothing_in_a_file_is_run(tmp_path):
    state = contest(300)[0][0.0].state_dict()
    torch.save({"model": state, "hook": Touches(tmp_path / "ran")}, tmp_path / "a.pt")
    ranked([tmp_path / "a.pt"], nn.Linear(6, 3))
    assert not (tmp_path / "ran").exists()


def test_one_file_is_held_at_a_time(tmp_path, monkeypatch):
    read, alive, most = checkpoint_files.read, weakref.WeakSet(), []

    def watched(path):
        gc.collect(0)
        most.append(len(alive))
        alive.add((state := read(path))["weight"])
        return state

    monkeypatch.setattr(checkpoint_files, "read", watched)
    for name, model in contest(300)[0].items():
        torch.save(model.state_dict(), tmp_path / f"{name}.pt")
    ranked(tmp_path.iterdir(), nn.Linear(6, 3))
    assert len(most) >= 5 and not any(most)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            {"weight": torch.zeros(3, 6), "gain": torch.ones(1)},
            "It lacks bias. The model lacks gain.",
        ),
        (nn.Linear(6, 4).state_dict(), r"weight \(\(4, 6\), and the model's is \(3, 6\)\)"),
        (nn.Linear(6, 3), "save model.state_dict"),
        (
            nn.ModuleDict({it: nn.Linear(6, 3) for it in "ab"}).state_dict(),
            "several sets.*'a.', 'b.'",
        ),
        (b"PK not a checkpoint", "Cannot read the weights"),
    ],
    ids=["keys", "shapes", "whole model", "two models", "damaged"],
)
def test_a_file_that_does_not_fit_is_named_with_what_differs(tmp_path, saved, message):
    file, model = tmp_path / "odd.pt", nn.Linear(6, 3)
    file.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, file)
    before = model.weight.clone()
    with pytest.raises(InputError, match=message) as caught:
        ranked({"good": contest(300)[0][0.0].state_dict(), "odd": file}, model)
    assert "odd.pt" in str(caught.value) and torch.equal(model.weight, before)


def test_of_a_model_and_its_average_it_says_which_it_took():
    models = contest(300, noise=(1.5, 0.0))[0]
    states = [it.state_dict() for it in models.values()]
    both = {
        "a": {"ema": states[1], "model": states[0]},
        "b": {"ema": states[0], "model": states[1]},
    }
    with pytest.warns(EvalkitWarning, match="under 'model', and not 'ema'"):
        assert ranked(both, nn.Linear(6, 3)).best == "b"


def test_the_live_model_can_be_a_candidate_beside_saved_ones():
    models = contest(300, noise=(1.5, 0.0))[0]
    live, old = models[0.0], models[1.5].state_dict()
    for now in (live, live.state_dict()):
        assert ranked({"old": old, "now": now}, live).best == "now"
    with pytest.raises(InputError, match=r"copy.deepcopy\(model.state_dict"):
        ranked({epoch: live.state_dict() for epoch in range(3)}, live)


def test_a_tied_weight_that_is_saved_once_loads_and_comes_back(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return model

    model, others = tied(), [tied(), tied()]
    before = copy.deepcopy(model.state_dict())
    save_model(others[1], tmp_path / "b.safetensors")
    field = Candidates({0: others[0].state_dict(), 1: tmp_path / "b.safetensors"}, model)
    for name in (0, 1, 0):
        torch.testing.assert_close(field.model(name).state_dict(), others[name].state_dict())
    field.restore()
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_older_keys_load_through_the_models_own_hooks():
    old, model = (
        nn.utils.weight_norm(nn.Linear(6, 3)),
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    )
    loaded = Candidates({0: old.state_dict()}, model).model(0)
    torch.testing.assert_close(loaded.weight, old.weight)
