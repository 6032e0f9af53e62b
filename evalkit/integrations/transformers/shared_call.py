"""One call of the model for each batch, which serves both Trainer's loss and `predict`.

Trainer goes first. When `predict` then makes the same call, it gets that output. Any other call
runs the model, so neither the loss nor a score is ever of other inputs than were asked for.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from evalkit.base.errors import EvalkitWarning
from evalkit.base.torch_private import intercepting_calls, uncompiled, version_of
from evalkit.batches.packing import Packed, is_plain, pack
from evalkit.batches.walking import leaves
from evalkit.distributed.replicas import unwrapped

_ONLY_FOR_THE_LOSS = "num_items_in_batch"

Arguments = dict[str, Any]


class SharedCall:
    """For one evaluation.

    The two calls may differ in whether they have the labels, and in flags that `predict` adds, such
    as `output_hidden_states`. Those can change the logits, so both calls run for the first such
    batch. If they agree, Trainer's call takes the arguments of both from then on.
    """

    def __init__(self, label_names: list[str]) -> None:
        self._labels = set(label_names)
        self._has_compared = False
        self._added: Arguments = {}  # to Trainer's call. A label's value is None.
        self._form: int | None = None  # which of `_unlabelled` the model gives without labels

    def run(
        self, model: Any, batch: Arguments, loss: Callable[[], Any], predict: Callable[[], Any]
    ) -> tuple[Any, Any]:
        """What `loss` and `predict` give."""
        names = dict(enumerate(inspect.signature(uncompiled(unwrapped(model)).forward).parameters))
        kept: list[_Call] = []
        misses: list[set[str]] = []  # for each call that `predict` has run, what was different

        def named(args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
            given = {names.get(at, f"argument {at}"): it for at, it in enumerate(args)} | kwargs
            return {k: it for k, it in given.items() if it is not None and k != _ONLY_FOR_THE_LOSS}

        def for_trainer(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if kept:
                return call(*args, **kwargs)
            given = named(args, kwargs)
            added = {k: batch.get(k, it) for k, it in self._added.items() if k not in given}
            output = call(*args, **kwargs | added)
            kept.append(_Call(model, given | added, output))
            return self._without_loss(output) if self._labels & added.keys() else output

        def for_predict(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given, first = named(args, kwargs), kept.pop() if kept else None
            differences = first.differences(model, given) if first else set()
            if first and not differences:
                return first.output.unpack()[0]
            if first and self._form is not None and differences <= self._labels - given.keys():
                return self._without_loss(first.output.unpack()[0])
            output = call(*args, **kwargs)
            if not (first and self._learn(first, given, differences, batch, output)):
                misses.append(differences)
            return output

        with intercepting_calls(model, for_trainer):
            value = loss()
        with intercepting_calls(model, for_predict):
            output = predict()
        if len(misses) == 1 and misses[0]:  # generation makes many calls
            warnings.warn(
                "The model runs a second time for eval_loss, as predict's call and Trainer's "
                f"differ in: {', '.join(sorted(misses[0]))}. To run it once, call "
                "model(**batch).",
                EvalkitWarning,
                stacklevel=1,
            )
        return value, output

    def _learn(
        self, first: "_Call", given: Arguments, differences: set[str], batch: Arguments, ours: Any
    ) -> bool:
        """Whether one call can serve both from now on."""
        left_out = differences & self._labels - given.keys()
        extra = {k: given[k] for k in differences & given.keys() - first.stamps.keys()}
        labels = {k: None for k, it in extra.items() if k in self._labels and it is batch.get(k)}
        flags = {k: it for k, it in extra.items() if isinstance(it, bool)}
        if self._has_compared or differences != {*left_out, *labels, *flags}:
            return False
        self._has_compared, theirs = True, first.output.unpack()[0]
        labelled, other = (ours, theirs) if labels else (theirs, ours)
        for form, output in enumerate(_unlabelled(labelled) if labels or left_out else [labelled]):
            if _agree(output, other, bool(flags)):
                self._added, self._form = labels | flags, form if labels or left_out else None
                return True
        return False

    def _without_loss(self, output: Any) -> Any:
        return _unlabelled(output)[self._form or 0]


class _Call:
    """Trainer's call, as it was before `compute_loss` could change the output in place."""

    def __init__(self, model: Any, given: Arguments, output: Any) -> None:
        self._given = given  # so that no other object gets one of the ids in `stamps`
        self.stamps = {name: _stamp(it) for name, it in given.items()}
        self.output: Packed = pack((output,)).map(_safe_from_changes)
        self._state = _state_of(model), _stamp(self.output.leaves)

    def differences(self, model: Any, given: Arguments) -> set[str]:
        stamps = {name: _stamp(it) for name, it in given.items()}
        found = {it for it in stamps | self.stamps if stamps.get(it) != self.stamps.get(it)}
        if self._state != (_state_of(model), _stamp(self.output.leaves)):
            found.add("the state of the model or its output")
        return found


def _safe_from_changes(array: Any) -> Any:
    """Trainer scales the loss in place, and an inference tensor does not count its changes."""
    is_at_risk = torch.is_tensor(array) and (not array.ndim or array.is_inference())
    return array.clone() if is_at_risk else array


def _stamp(value: Any) -> list[Any]:
    """Equal for the same objects, unless a tensor has changed in place. It reads no tensor."""
    return [
        (path, id(it), version_of(it) if torch.is_tensor(it) else None)
        for path, it in leaves(value)
    ]


def _state_of(model: Any) -> Any:
    """`predict` may switch autocast, a mode or an adapter, add a hook, or swap the weights."""
    attributes = [
        len(it) if isinstance(it, dict) else it
        for part in model.modules()
        for it in vars(part).values()
        if isinstance(it, dict | int | float | str)
    ]
    weights = [
        (id(it), version_of(it), is_plain(it.data) and it.data_ptr()) for it in model.parameters()
    ]
    casts = [torch.is_autocast_enabled(it) for it in ("cpu", "cuda", "mps", "xpu")]
    return attributes, weights, casts, torch.is_grad_enabled()


def _unlabelled(output: Any) -> list[Any]:
    """What a model that gave `output` may give without labels."""
    if isinstance(output, Mapping):
        kind: Any = type(output)
        rest = {name: it for name, it in output.items() if name != "loss"}
        return [kind(**rest), kind(**rest, loss=None)]
    return [output[1:], *output[1:2], (None, *output[1:])] if type(output) is tuple else [output]


def _agree(one: Any, other: Any, has_flags: bool) -> bool:
    """Flags may add or drop items. A loss may be a mean in one, and a sum over a count."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        shared = [name for name in one if name in other]
        if not shared or not (has_flags or one.keys() == other.keys()):
            return False
        one, other = ([it[name] for name in shared] for it in (one, other))
    left, right = ([torch.as_tensor(it) for it in pack((own,)).arrays] for own in (one, other))
    return len(left) == len(right) and all(
        torch.equal(a, b) if a.ndim or b.ndim else torch.allclose(a, b)
        for a, b in zip(left, right, strict=True)
    )
