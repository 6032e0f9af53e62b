"""The candidates by name, each as a model when its turn comes. `model` gets its weights back."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.errors import InputError
from evalkit.batches.packing import is_plain
from evalkit.distributed.sharded_models import refuse_sharded
from evalkit.evaluation.choosing.checkpoint_files import weights_file
from evalkit.evaluation.choosing.fitting import State, weights_for

_KINDS = "a dict by name, of models, or of state dicts or paths to load into model="


class Candidates:
    def __init__(self, given: Any, model: Any) -> None:
        if isinstance(given, Iterable) and not isinstance(given, Mapping | str | Module):
            paths = list(given)
            given = {str(it): it for it in paths} if all(map(_is_path, paths)) else paths
        if not isinstance(given, Mapping) or any(map(torch.is_tensor, given.values())):
            raise InputError(f"candidates must be {_KINDS}, not a {type(given).__name__}.")
        if not given:
            raise InputError("There are no candidates. If they come from a pattern, check it.")
        self.sources = {
            name: weights_file(it) if _is_path(it) else it for name, it in given.items()
        }
        self.remarks: dict[str, None] = {}
        self._model = model
        self._loaded: Any = None  # the source whose weights it has, unless they are its own
        self._before: State = {}  # on the CPU, whatever has been written over
        if weights := [name for name, it in self.sources.items() if self.is_weights(it)]:
            if not isinstance(model, Module):
                raise InputError(
                    f"The candidate {weights[0]!r} has only weights. Pass the torch.nn.Module to "
                    "load them into, as model=."
                )
            refuse_sharded(model, "Loading checkpoints")
            self._copy_live_weights()

    @staticmethod
    def is_weights(source: Any) -> bool:
        return isinstance(source, Path | Mapping)

    def _copy_live_weights(self) -> None:
        """A `state_dict()` that was not copied would change as soon as another is loaded."""
        live = {_memory_of(it) for it in self._model.state_dict().values()} - {None}
        copies: dict[Any, torch.Tensor] = {}
        all_live = []

        def secured(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: secured(it) for key, it in value.items()}
            if (memory := _memory_of(value)) not in live:
                return value
            seen.add(memory)
            place = value.data_ptr(), value.shape, value.stride()
            return copies[place] if place in copies else copies.setdefault(place, _copy(value))

        for name, source in self.sources.items():
            if isinstance(source, Mapping):
                seen: set[Any] = set()
                self.sources[name] = secured(source)
                all_live += [name] if live and seen == live else []
        if len(all_live) > 1:
            raise InputError(
                f"The candidates {all_live[0]!r} and {all_live[1]!r} are both the model's weights "
                "as they are now, since state_dict() makes no copy. While training, keep "
                "copy.deepcopy(model.state_dict())."
            )

    def model(self, name: Any) -> Any:
        if not self.is_weights(source := self.sources[name]):
            self.restore()  # it may be `model`, or share layers with it
            return source
        if self._loaded is not source:
            where = f" ({source})" if isinstance(source, Path) else ""
            state, remark = weights_for(self._model, source, f"The candidate {name!r}{where}")
            self.remarks |= dict.fromkeys(filter(None, [remark]))
            own = self._model.state_dict()
            self._before |= {key: _copy(own[key]) for key in state.keys() - self._before.keys()}
            self._loaded = ()
            self._load(self._before | state)
            self._loaded = source
        return self._model

    def restore(self) -> None:
        if self._loaded is not None:
            self._load(self._before)
            self._loaded = None

    def to(self, device: torch.device) -> None:
        for model in (self._model, *self.sources.values()):
            if isinstance(model, Module):
                model.to(device)

    def _load(self, state: State) -> None:
        """Of two keys for one tied weight, the candidate's comes last, and so holds."""
        own = self._model.state_dict(keep_vars=True)
        new = {id(own[key]): it for key, it in state.items() if it is not self._before[key]}
        whole = OrderedDict(
            {k: new.get(id(own[k]), it) for k, it in state.items() if it is not None}
        )
        vars(whole).update(vars(own))  # the layers' versions
        self._model.load_state_dict(whole, strict=False)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _memory_of(value: Any) -> int | None:
    is_dense = torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    return value.untyped_storage().data_ptr() or None if is_dense and is_plain(value.data) else None


def _copy(value: Any) -> Any:
    if torch.nn.parameter.is_lazy(value):
        return None
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
