import threading

import pytest
import torch
from helpers import Total

from evalkit import BackgroundValidator, InputError

ONE = [(torch.ones(1, 1), 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": abs}, "must be a torch.nn.Module"),
        ({"loader": iter(ONE)}, "one-shot"),
        ({"metrics": {"m": Total(threading.Lock().acquire)}}, "cannot be sent.*lock"),
        ({"device": "cuda:99"}, "There is no device"),
        ({"max_pending": 0}, "max_pending"),
        ({"when_full": "drop"}, "wait, skip"),
        ({"devices": "all"}, "must be one of predict"),
        ({"distributed": True}, "needs a process group"),
    ],
)
def test_bad_arguments(change, message):
    job = {"model": torch.nn.Linear(1, 1), "loader": ONE, "metrics": {"m": Total()}}
    with pytest.raises(InputError, match=message):
        BackgroundValidator(**{**job, **change}, threads=1)
