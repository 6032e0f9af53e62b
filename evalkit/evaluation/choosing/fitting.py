"""Finds a model's weights in what a checkpoint holds, under the model's own keys."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from evalkit.base.errors import InputError
from evalkit.base.text import shortened
from evalkit.evaluation.choosing import adapters, checkpoint_files

State = dict[str, Any]

_USUAL_PLACES = ("", "state_dict", "model", "model_state_dict")  # beside others, such as "ema"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class Weights(NamedTuple):
    state: State
    remark: str = ""  # which were taken, of several sets that fit


class _Keys(NamedTuple):
    own: State
    known: dict[str, str]  # the model's own key for each that a file may have
    needed: dict[str, str]  # and for each that it must have
    unsaved: set[str]  # buffers that other versions of the model saved


class _Match(NamedTuple):
    place: str
    prefix: str
    state: State
    faults: dict[str, list[str]]  # keys, by what is wrong with them

    @property
    def where(self) -> str:
        return repr("/".join(filter(None, (self.place, self.prefix))))


def weights_for(model: Module, source: Any, name: str) -> Weights:
    """`source` is a file or a dict."""
    is_file = isinstance(source, Path)
    if is_file and source.name.startswith("adapter_"):
        adapters.check(model, source)
    found = list(_dicts_in(checkpoint_files.read(source) if is_file else source))
    matches = [it for keys in _spellings(model) for each in found for it in _matches(keys, *each)]
    # The same tensors may be found under several spellings.
    fits = [
        *{frozenset(map(id, it.state.values())): it for it in matches if not it.faults}.values()
    ]
    if not fits:
        converted = _from_pretrained(model, source) if is_file else None
        if converted := converted or _by_its_hooks(model, found):
            return Weights(converted)
        raise InputError(f"{name} does not fit the model. {_misfit(matches)}")
    places = {it.place for it in fits}
    usual = next((it for it in _USUAL_PLACES if it in places), None)
    chosen = [it for it in fits if usual in (it.place, None)]
    if len(chosen) > 1:
        raise InputError(
            f"{name} has several sets of weights that fit the model: "
            f"{', '.join(it.where for it in chosen)}. Pass the one that you mean as a state dict, "
            "from torch.load(path, mmap=True), or pass the model that holds them all."
        )
    others = ", ".join(it.where for it in fits if it is not chosen[0])
    remark = f"The weights are those under {chosen[0].where}, and not {others}." if others else ""
    return Weights(chosen[0].state, remark)


def _dicts_in(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    if isinstance(saved, list | tuple) and not place:
        saved = dict(enumerate(saved))
    if isinstance(saved, Mapping) and len(place) < 3:
        if all(isinstance(it, str) for it in saved) and any(map(torch.is_tensor, saved.values())):
            yield "/".join(place), dict(saved)
        for key, inner in saved.items():
            yield from _dicts_in(inner, (*place, str(key)))


def _spellings(model: Module) -> Iterator[_Keys]:
    """A file has all of the model, or only its adapter."""
    own = model.state_dict(keep_vars=True)
    plain = {_WRAPPERS.sub("", key): key for key in own}
    unsaved = {_WRAPPERS.sub("", key) for key, _ in model.named_buffers(remove_duplicate=False)}
    yield _Keys(own, plain, plain, unsaved)
    if adapters.has_adapter(model) and (theirs := adapters.saved_keys(model)):
        theirs = {_WRAPPERS.sub("", key): it for key, it in theirs.items()}
        yield _Keys(own, plain | theirs, theirs, unsaved)


def _matches(keys: _Keys, place: str, saved: State) -> Iterator[_Match]:
    """As it is, and below each prefix that a module around the model may have added."""
    ends = [f".{it}" for it in [*keys.needed][:1] + [*keys.needed][-1:]]
    prefixes = {key[: 1 - len(end)] for key in saved for end in ends if key.endswith(end)}
    for prefix in ["", *sorted(prefixes)]:
        below = (key for key in saved if key.startswith(prefix))
        inside = {_WRAPPERS.sub("", key.removeprefix(prefix)): saved[key] for key in below}
        state = {keys.known[key]: it for key, it in inside.items() if key in keys.known}
        own = keys.own
        given = {id(own[key]) for key in state}  # a tied weight is saved once
        missing = (it for it in keys.needed.values() if id(own[it]) not in given)
        faults = {
            "It lacks": [it for it in missing if not it.endswith("num_batches_tracked")],
            "The model lacks": sorted(inside.keys() - keys.known.keys() - keys.unsaved),
            "The shapes differ for": [
                f"{key} ({_shape(it)}, and the model's is {_shape(own[key])})"
                for key, it in state.items()
                if not torch.nn.parameter.is_lazy(own[key]) and _shape(it) != _shape(own[key])
            ],
        }
        yield _Match(place, prefix, state, {what: it for what, it in faults.items() if it})


def _shape(value: Any) -> Any:
    if isinstance(value, checkpoint_files.Skipped):
        return "an object that weights_only does not load"
    return tuple(value.shape) if torch.is_tensor(value) else "no tensor"


def _misfit(matches: list[_Match]) -> str:
    if not matches:
        return "It has no state dict. If it is a whole model, save model.state_dict() in its place."
    closest = min(matches, key=lambda it: (-len(it.state), sum(map(len, it.faults.values()))))
    sentences = [
        f"{what} {shortened(', '.join(keys[:8]), 600)}"
        + (f" and {len(keys) - 8:,} more." if len(keys) > 8 else ".")
        for what, keys in closest.faults.items()
    ]
    return " ".join([*sentences, "Pass the model that it was saved from, or leave it out."])


def _by_its_hooks(model: Module, found: list[tuple[str, State]]) -> State | None:
    """A layer may take older keys as it loads, as `weight_norm` does."""
    for saved in (it for place, it in found if place in _USUAL_PLACES):
        with contextlib.suppress(Exception):  # the keys that differ say more
            (twin := copy.deepcopy(model)).load_state_dict(saved)
            return twin.state_dict()
    return None


def _from_pretrained(model: Module, file: Path) -> State | None:
    """transformers saves some models under other keys than they have, and converts them back."""
    load = getattr(type(model), "from_pretrained", None)
    if not (load and hasattr(model, "config") and file.with_name("config.json").is_file()):
        return None
    if checkpoint_files.weights_file(file.parent) != file:
        return None
    try:
        twin, differences = load(file.parent, output_loading_info=True, weights_only=True)
    except Exception:  # the keys that differ say more
        return None
    match = next(_matches(next(_spellings(model)), "", twin.state_dict()))
    return None if any(differences.values()) or match.faults else match.state
