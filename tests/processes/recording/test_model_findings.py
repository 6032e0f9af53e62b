"""Each finding about the model, its metrics and its memory, with its cause and without."""

import multiprocessing

import pytest
import torch
from unit.recording.test_model_findings import Encoder, findings

pytestmark = pytest.mark.usefixtures("one_thread")


def test_waiting_for_a_new_process_pool(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time; time.sleep(0.03)")
    monkeypatch.syspath_prepend(tmp_path)

    def validate():
        __import__("imported_late")  # which says nothing about how long a child's imports take
        [model(ids) for ids in torch.ones(3, 9).long()]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(torch.get_num_threads)

    model = Encoder()
    found = findings(validate)
    assert list(found) == ["worker-startup"]
    assert found["worker-startup"].evidence == {"method": "spawn"}
