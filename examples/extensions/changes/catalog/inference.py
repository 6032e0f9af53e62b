"""A change, in a file of its name. It becomes a field of `Settings`.

`tune` tries its `values`, and tests/unit/changes/test_contract.py tests it. A rule that passes
`change=("inference", True)` to `found` gets a trial.
"""

import contextlib

import torch

from evalkit.changes.change import Alters, Change, Code


class Inference(Change):
    """Call the model in inference mode."""

    name, default, alters = "inference", False, Alters.TIMING

    @classmethod
    def values(cls, job):
        return [True]

    @contextlib.contextmanager
    def on_call(self, call, model, device):
        yield torch.inference_mode()(call)

    def code(self, device):
        return Code(around="with torch.inference_mode():\n    ...")
