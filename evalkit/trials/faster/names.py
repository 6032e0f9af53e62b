"""What a function's names say that it does."""

import functools
import re
from types import CodeType, FrameType

from torch.optim import Optimizer

from evalkit.base.libraries import is_installed, within
from evalkit.base.system.frames import variables_of
from evalkit.changes.reach import names_in
from evalkit.trials.faster.outlook import reached

_VALIDATES = re.compile(r"\b(val|valid|validat\w*|eval|evaluat\w*|test|testing)\b")
_TRAINS = re.compile(r"\b(train|training|fit)\b")
_MAKES_DATA = re.compile(r"\b(pseudo\w*|extract\w*|features|mine|mining|precompute)\b")
_PREDICTS = re.compile(r"\b(predict|labels?)\b")
_SCORES = re.compile(
    r"\b(argmax|topk|acc|accuracy|correct|loss(es)?|criterion|entropy|perplexity|metrics?|scores?)\b"
)
_OF_TRAINING = re.compile(r"\b(backward|fit|optim|zero grad|cross val\w*|minimize|lstsq|solve)\b")
_OF_ESTIMATORS = ("fit", "get_params")  # scikit-learn's protocol


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return re.sub(r"[_\d]|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def validates(code: CodeType) -> bool:
    """Going by its own name, or by its class's."""
    return bool(_VALIDATES.search(_words(code.co_qualname.split("<locals>")[-1])))


def makes_data(code: CodeType) -> bool:
    return bool(_MAKES_DATA.search(_words(code.co_name)))


def predicts(code: CodeType) -> bool:
    """In a program that trains, that may be to make labels."""
    return makes_data(code) or bool(_PREDICTS.search(_words(code.co_name)))


def trains(frame: FrameType) -> bool:
    code = frame.f_code
    is_named = bool(_TRAINS.search(_words(code.co_name))) and not validates(code)
    return not _is_plumbing(frame) and (is_named or "backward" in code.co_names)


def scores(frame: FrameType) -> bool:
    """Whether the user's code there names a score, or a step towards one."""
    return not _is_plumbing(frame) and _names_a_score(frame.f_code)


@functools.lru_cache(maxsize=4096)
def _names_a_score(code: CodeType) -> bool:
    names = () if is_installed(code.co_filename) else (*names_in(code), *code.co_varnames)
    return any(_SCORES.search(_words(it)) for it in names)


def leads_to_training(frame: FrameType) -> bool:
    """Whether it trains, or can reach what does."""
    if _is_plumbing(frame):
        return False
    if is_installed((code := frame.f_code).co_filename):
        return trains(frame) or "fit" in code.co_names
    variables = [] if code.co_name == "<module>" else list(variables_of(frame).values())
    return trains(frame) or any(map(_is_for_training, reached(code, frame.f_globals, variables)))


def _is_plumbing(frame: FrameType) -> bool:
    return within(str(frame.f_globals.get("__name__")), ("evalkit", "torch"))


def _is_for_training(thing: CodeType | type | str) -> bool:
    """Code that cannot be read may be."""
    if isinstance(thing, str):
        return True
    if isinstance(thing, CodeType):
        names = set(names_in(thing))
        # Validation names it to restore the mode, and a dataset to choose its split.
        is_named = "train" in names and not (validates(thing) or thing.co_name == "__init__")
        is_open = "import_module" in names
        return is_named or is_open or any(_OF_TRAINING.search(_words(it)) for it in names)
    is_an_estimator = all(any(name in vars(it) for it in thing.__mro__) for name in _OF_ESTIMATORS)
    return is_an_estimator or issubclass(thing, Optimizer)
