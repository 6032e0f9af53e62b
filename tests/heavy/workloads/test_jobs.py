import os
from pathlib import Path

import pytest
import torch

from evalkit.workloads import digits, mri
from evalkit.workloads.workload import fitted


def test_the_mri_model_is_real_and_both_hausdorffs_agree():
    usual, built_in = (mri.load(4, built_in=flag).run().metrics for flag in (False, True))
    assert usual["dice"]["dice"] > 0.85 and 0 < usual["hausdorff"] < 48
    assert built_in["hausdorff"] == pytest.approx(usual["hausdorff"], abs=1e-9)


def test_a_damaged_cache_is_fitted_again_to_the_same_model():
    state = torch.get_rng_state()
    first = digits.load().run().metrics
    (cached,) = Path(os.environ["XDG_CACHE_HOME"], "evalkit").glob("digits*")
    cached.write_bytes(b"cut short")
    assert digits.load().run().metrics["loss"] == pytest.approx(first["loss"], rel=1e-3)
    assert first["digits"]["accuracy"] > 0.9 and cached.stat().st_size > 1000
    assert torch.equal(torch.get_rng_state(), state)


def test_fitting_takes_one_thread_and_gives_the_others_back():
    def loss(model):
        threads.append(torch.get_num_threads())
        return model.weight.sum()

    threads = []
    fitted("one thread", lambda: torch.nn.Linear(1, 1), 1, loss)
    assert (threads, torch.get_num_threads()) == ([1], 2)
