"""Which phase a function on the stack belongs to, judged by its name and its class."""

import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from evalkit.base.libraries import METRIC_LIBRARIES, within
from evalkit.timing.record import IMPORTS, Label

# Users do not edit these. Any other package may be their own, wherever it is installed.
_INFRASTRUCTURE = (
    *METRIC_LIBRARIES,
    *("torch", "torchvision", "torchaudio", "timm", "transformers", "tokenizers", "datasets"),
    *("huggingface_hub", "safetensors", "fsspec", "filelock", "httpx", "requests", "urllib3"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "accelerate"),
    *("ignite", "monai", "numpy", "scipy", "sklearn", "skimage", "pandas", "PIL", "nibabel"),
    *("IPython", "ipykernel", "tqdm", "rich", "line_profiler", "decorator", "evalkit"),
)
_DEMOS = ("evalkit.workloads", "evalkit.workshop.stand_ins")  # they stand in for users' code
_UPDATE = {"update", "add", "add_batch", "accumulate", "process", "__call__"}
_COMPUTE = {"compute", "aggregate", "result", "results", "score", "scores", "summarize", "finalize"}
_PREDICT = {"predict", "predict_proba", "predict_batch", "generate", "forward", "infer"}
_LIBRARY_COMPUTE = _COMPUTE | {"completed", "evaluate", "corpus_score"}
_SCORER_NAME = re.compile(r"(Scorer|Metrics?|Meter|Evaluator)$")


def is_library(module: str, code: CodeType) -> bool:
    if within(module, _DEMOS):
        return False
    standard = module.partition(".")[0] in sys.stdlib_module_names
    return standard or code.co_filename.startswith("<frozen") or within(module, _INFRASTRUCTURE)


def is_library_metric(kind: type) -> bool:
    return any(within(base.__module__, METRIC_LIBRARIES) for base in kind.__mro__)


def may_have_role(module: str, code: CodeType) -> bool:
    """A cheap first look, whose answer can be kept for each function."""
    if code.co_name == "_find_and_load" or within(module, METRIC_LIBRARIES):
        return True
    named = code.co_name in _UPDATE | _COMPUTE | _PREDICT or code.co_name == "__init__"
    return named and _is_method(code) and (code.co_name in _PREDICT or not is_library(module, code))


def role(frame: FrameType, class_of: Callable[[FrameType], type]) -> Label | None:
    """The label for time under `frame`, which `may_have_role`."""
    code = frame.f_code
    function = code.co_name
    if function == "_find_and_load":
        return IMPORTS
    if not _is_method(code):
        return _library_function(frame)
    if function in _PREDICT and not within(str(frame.f_globals.get("__name__")), METRIC_LIBRARIES):
        return Label("predict", source="sampled")
    kind = class_of(frame)
    if is_library_metric(kind):
        computes = function in _LIBRARY_COMPUTE or "_wrap_compute" in code.co_qualname
    elif _is_scorer(kind):
        computes = function in _COMPUTE
    else:
        return None
    phase = "scorer-init" if function == "__init__" else "compute" if computes else "accumulate"
    return Label(phase, kind.__name__, "sampled")


def _is_method(code: CodeType) -> bool:
    return (code.co_argcount > 0 and code.co_varnames[0] == "self") or "self" in code.co_freevars


def _is_scorer(kind: type) -> bool:
    updates = any(hasattr(kind, name) for name in _UPDATE - {"__call__"})
    computes = any(hasattr(kind, name) for name in _COMPUTE)
    return (updates and computes) or bool(_SCORER_NAME.search(kind.__name__))


def _library_function(frame: FrameType) -> Label | None:
    name = frame.f_code.co_name
    if name.startswith(("_", "<")) or "<locals>" in frame.f_code.co_qualname:
        return None
    return Label("accumulate", f"{name}()", "sampled")
