"""Every way to capture, copy or save a model. It imports no evalkit, so it also runs without.

`python captures.py save FOLDER` writes an artefact for each way, and `load FOLDER` runs them.
"""

import copy
import importlib.util
import io
import pickle
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

X = torch.linspace(-1, 1, 32).reshape(2, 1, 4, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.body(x))


class WithExports(Net):
    @torch.jit.export
    def features(self, x):
        return self.body(x)


def compiled(model, in_place=False):
    graphs = []
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    if in_place:
        (model := copy.deepcopy(model)).compile(**options)
    else:
        model = torch.compile(model, **options)
    model(X), model(X)
    assert len(graphs) == 1
    return model


def packaged(model):
    with torch.package.PackageExporter(file := io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "parts.pkl", nn.Sequential(model.body, model.head))
    file.seek(0)
    return torch.package.PackageImporter(file).load_pickle("model", "parts.pkl")


def quantised(model):
    from torch.ao import quantization

    body = quantization.fuse_modules(model.body, ["0", "1", "2"])
    parts = quantization.QuantStub(), body, copy.deepcopy(model.head), quantization.DeQuantStub()
    whole = nn.Sequential(*parts).eval()
    whole.qconfig = quantization.default_qconfig
    (observed := quantization.prepare(whole))(X)
    return torch.jit.script(quantization.convert(observed))


def quantised_by_fx(model):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    observed = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (X,))
    observed(X)
    return torch.jit.script(quantize_fx.convert_fx(observed))


def onnx_graph(model):
    """What the TorchScript exporter captures. The `onnx` package only writes it down."""
    if importlib.util.find_spec("onnx"):
        torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False)
    graph, _ = torch.jit._get_trace_graph(model, (X,))
    kinds = [node.kind() for node in graph.nodes()]
    return lambda _: torch.tensor(len(kinds))


def with_gradient(call):
    def run(x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(call(x).sum(), x)[0]

    return run


def functional(model):
    return lambda x: torch.func.functional_call(model, dict(model.named_parameters()), (x,))


WAYS = {
    "trace": lambda it: torch.jit.trace(it, X),
    "trace_module": lambda it: torch.jit.trace_module(it, {"forward": X}),
    "trace_with_exports": lambda _: torch.jit.trace(WithExports().eval(), X),
    "trace_layer": lambda it: torch.jit.trace(it.body[0], X),
    "script": torch.jit.script,
    "freeze": lambda it: torch.jit.freeze(torch.jit.trace(it, X)),
    "export": lambda it: torch.export.export(it, (X,), strict=False),
    "export_strict": lambda it: torch.export.export(it, (X,), strict=True),
    "symbolic_trace": torch.fx.symbolic_trace,
    "make_fx": lambda it: make_fx(it)(X),
    "make_fx_pre_dispatch": lambda it: make_fx(it, pre_dispatch=True)(X),
    "compile": compiled,
    "compile_in_place": lambda it: compiled(it, in_place=True),
    "onnx": onnx_graph,
    "whole": lambda it: it,
    "pickle": lambda it: pickle.loads(pickle.dumps(it)),
    "deepcopy": copy.deepcopy,
    "package": packaged,
    "vmap": lambda it: torch.vmap(lambda x: it(x[None])),
    "grad": lambda it: torch.func.grad(lambda x: functional(it)(x).sum()),
    "jacfwd": torch.func.jacfwd,
    "functionalize": torch.func.functionalize,
    "checkpoint": lambda it: with_gradient(lambda x: checkpoint(it, x, use_reentrant=False)),
    "dynamic_quantisation": torch.ao.quantization.quantize_dynamic,
    "quantisation": quantised,
    "fx_quantisation": quantised_by_fx,
}
PICKLED = ("whole", "pickle", "deepcopy", "symbolic_trace", "dynamic_quantisation")


def capture(way, model):
    """The artefact, and what must not depend on the profiler: its output and its code."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        artefact = WAYS[way](model)
    runs = artefact.module() if isinstance(artefact, torch.export.ExportedProgram) else artefact
    code = runs.code if isinstance(runs, torch.fx.GraphModule) else ""
    if isinstance(runs, torch.jit.ScriptModule):
        code = [node.kind() for node in runs.inlined_graph.nodes()]
    return artefact, (runs(X).tolist(), code)


def as_bytes(way, artefact):
    """Empty for what cannot be saved."""
    file = io.BytesIO()
    if isinstance(artefact, torch.jit.ScriptModule):
        torch.jit.save(artefact, file)
    elif isinstance(artefact, torch.export.ExportedProgram):
        torch.export.save(artefact, file)
    elif way in PICKLED:
        torch.save(artefact, file)
    return file.getvalue()


def validate(model, halfway=lambda: None):
    with torch.no_grad():
        for step, inputs in enumerate(DataLoader(X.repeat(4, 1, 1, 1), 2)):
            model(inputs)
            if step == 1:
                halfway()


def save(folder):
    validate(model := Net().eval())
    for way in WAYS:
        artefact, (output, _) = capture(way, model)
        if data := as_bytes(way, artefact):
            (folder / way).write_bytes(pickle.dumps((data, output)))


def load(folder):
    for path in folder.iterdir():
        data, output = pickle.loads(path.read_bytes())
        if path.name.startswith("export"):
            model = torch.export.load(io.BytesIO(data)).module()
        elif path.name in PICKLED:
            model = torch.load(io.BytesIO(data), weights_only=False)
        else:
            model = torch.jit.load(io.BytesIO(data))
        torch.testing.assert_close(model(X).tolist(), output)
    assert "evalkit" not in sys.modules


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
