"""All that a score depends on, as it is at one moment."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from evalkit.base import torch_private
from evalkit.base.errors import InputError
from evalkit.base.random_state import RandomState
from evalkit.batches.packing import Packed, is_array, pack
from evalkit.changes.eval_mode import autocasting, current_autocasts, device_of
from evalkit.data.accelerate import picklable
from evalkit.evaluation.loop import Evaluation
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.validator.store import Store, Stored
from evalkit.workers import pickling
from evalkit.workers.apart import Apart, Bytes

_CPU = torch.device("cpu")

Around = Callable[[], contextlib.AbstractContextManager[dict[str, Any]]]


@contextlib.contextmanager
def _nothing_more() -> Iterator[dict[str, Any]]:
    yield {}


class Task(NamedTuple):
    """What is to be validated now. It refers to the user's live objects."""

    evaluation: Evaluation
    as_given: Module  # with its wrappers, so that it can load the weights' keys
    device: torch.device
    substitutes: Mapping[int, Any]  # what goes to the other process for an object, by its id
    wanted: Wanted  # it is drawn in the validator's process, so that training does not wait
    around: Around = _nothing_more  # its dict joins the scores


class Moment(NamedTuple):
    """A task, with the state of the thread that submitted it."""

    evaluation: Evaluation
    wanted: Wanted
    around: Around
    device: torch.device
    random_state: RandomState
    device_random_state: torch.Tensor | None
    autocasts: dict[str, torch.dtype]
    global_hooks: dict[str, Any]

    @classmethod
    def of(cls, task: Task) -> "Moment":
        own, state = device_of(task.evaluation.model), None
        if own is not None and own.type == task.device.type != "cpu":
            state = torch.get_device_module(own).get_rng_state(own)
        evaluation = dataclasses.replace(task.evaluation, device=task.device)
        return cls(
            evaluation,
            task.wanted,
            task.around,
            task.device,
            RandomState.current(),
            state,
            current_autocasts(),
            torch_private.global_forward_hooks(),
        )

    @contextlib.contextmanager
    def relived(self) -> Iterator[None]:
        """In the validator's process."""
        model: torch.nn.Module = self.evaluation.model
        if device_of(model) != self.device:
            model.to(self.device)
        torch_private.set_global_forward_hooks(self.global_hooks)
        self.random_state.restore()
        if (state := self.device_random_state) is not None:
            torch.get_device_module(self.device).set_rng_state(state, self.device)
        with autocasting(self.autocasts):
            yield


def pickled(task: Task) -> tuple[pickling.Pickled, list[Bytes]]:
    """Everything that the task can reach. The arrays are not copied yet."""
    apart, what = Apart(task.device, task.substitutes), "The model, the loader or a metric"
    with picklable(task.evaluation.model, task.device):
        found = pickling.for_child(Moment.of(task), what, "validate in the foreground", apart=apart)
    return found, apart.arrays


class Weights:
    """A model's `state_dict` at one moment. It shares its memory with that moment's snapshot."""

    def __init__(self, store: Store, nest: Packed, data: bytes, arrays: list[Stored]) -> None:
        self._store, self._nest, self._data, self._arrays = store, nest, data, arrays

    def state_dict(self) -> dict[str, Any]:
        """Tensors of its own, on the CPU. Tied ones stay tied."""
        arrays = pickling.loads(self._data, map(self._store.read, self._arrays))
        leaves = [arrays.get(at, leaf) for at, leaf in enumerate(self._nest.leaves)]
        return Packed(self._nest.skeleton, leaves).unpack()


def kept(store: Store, model: Module, arrays: list[Bytes]) -> tuple[list[Stored], Weights]:
    """Copies of `arrays`, and of the model's weights, most of which are among those."""
    nest, apart = pack(_state_of(model)), Apart(_CPU)
    data = pickling.dumps({at: it for at, it in enumerate(nest.leaves) if is_array(it)}, apart)
    stored = store.keep([*arrays, *apart.arrays])
    weights = Weights(store, nest.map(lambda _: None), data, stored[len(arrays) :])
    return stored[: len(arrays)], weights


def _state_of(model: Module) -> dict[str, Any]:
    state, detached = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
    for key, value in state.items():
        if torch.nn.parameter.is_lazy(value):
            raise InputError(
                f"{key} belongs to a lazy layer that has not run yet, so it has no values to "
                "validate. Run the model on one batch before submit()."
            )
        if isinstance(value, torch.Tensor):
            state[key] = detached.setdefault(id(value), value.detach())
    return state
