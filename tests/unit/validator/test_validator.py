import threading

import pytest
import torch
from helpers import Total

from evalkit import BackgroundValidator, InputError
from evalkit.validator.tally import Tally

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


@pytest.mark.parametrize(
    ("times", "ending"),
    [
        ({"copying": 0.5, "waiting": 1.0}, "So 6.50 s of them ran beside training."),
        ({"skipped": 2}, "without 2 skipped steps. So 8.00 s of them ran beside training."),
        ({"without_a_core": 4.0}, "Leave them a core."),
        ({"shared_device": "cuda:0"}, "Pass a spare GPU as device=."),
        ({"waiting": 5.0, "late_start": 4.0}, "to start. Validate in place in a run this short."),
        ({"waiting": 5.0, "late_start": 1.0}, "Train for longer between validations."),
        ({"copying": 6.0, "late_start": 9.0}, "the model and the data. Validate in place."),
    ],
)
def test_the_report_names_what_kept_it_from_winning(times, ending):
    assert Tally(passes=4, validating=8.0, **times).verdict.endswith(ending)
