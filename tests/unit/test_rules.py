"""The rules of this folder are enforced."""

import multiprocessing
import time

import pytest
import work
from helpers import Total, python

from evalkit import AsyncEvaluator


@pytest.mark.parametrize(
    ("offend", "folder"),
    [
        (lambda: time.sleep(0), "realtime"),
        (lambda: work.takes(0), "realtime"),
        (lambda: python("-c", ""), "processes"),
        (lambda: multiprocessing.Process().start(), "processes"),
        (lambda: AsyncEvaluator({"m": Total()}, strategy="process"), "processes"),
    ],
)
def test_a_sleep_or_a_child_process_is_refused(offences, offend, folder):
    with pytest.raises(pytest.fail.Exception, match=f"tests/{folder}"):
        offend()
    assert offences
    offences.clear()
