"""The profiler beside `torch.compile`."""

import warnings

import pytest
import torch
from torch import nn
from unit.recording.test_auto import loader

from evalkit import profiling

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.usefixtures("one_thread"),
]


@pytest.mark.parametrize("form", ["module", "function", "graph break"])
@pytest.mark.parametrize("warm", [True, False])
def test_a_compiled_model_neither_recompiles_nor_warns(form, warm):
    class Breaks(nn.Linear):
        def forward(self, inputs):
            hidden = super().forward(inputs)
            torch._dynamo.graph_break()
            return hidden.relu()

    def compilations(profiled):
        torch._dynamo.reset()
        graphs = []
        net = nn.Sequential(nn.Linear(4, 4), (Breaks if form == "graph break" else nn.Linear)(4, 2))
        target = net if form == "module" else lambda inputs: net(inputs) + 1
        model = torch.compile(target, backend=lambda graph, _: graphs.append(graph) or graph)
        if warm:
            model(torch.ones(2, 4))
        with (
            warnings.catch_warnings(action="error", category=UserWarning),
            profiling(auto=profiled),
        ):
            [model(inputs) for inputs, _ in loader()]
        model(torch.ones(2, 4))
        return len(graphs)

    with torch.no_grad():
        assert compilations(profiled=True) == compilations(profiled=False) > 0
