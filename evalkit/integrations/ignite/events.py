"""What evalkit's two ways into ignite share, and all that they use of its private API."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from evalkit.base.libraries import within
from evalkit.base.scores import Flat


def add_first(engine: Engine, event: Any, handler: Callable[..., Any]) -> Any:
    """ignite has no priorities, and only appends."""
    handle = engine.add_event_handler(event, handler)
    queue = engine._event_handlers[event]
    queue.insert(0, queue.pop())
    return handle


def checkpointed_by(engine: Engine) -> Iterator[Any]:
    """The objects that its `Checkpoint` handlers save."""
    for handler, arguments, _ in (it for own in engine._event_handlers.values() for it in own):
        if isinstance(checkpoint := getattr(handler, "__wrapped__", handler), Checkpoint):
            for saved in (checkpoint.to_save, *(it for it in arguments if isinstance(it, dict))):
                yield from saved.values()


def put_scores(engine: Engine, scores: Mapping[str, Any]) -> None:
    for name, value in scores.items():
        if isinstance(value, Mapping):  # as ignite does with a metric that gives several
            engine.state.metrics.update(value)
        scalar = isinstance(value, torch.Tensor) and not value.ndim
        if not (isinstance(value, Mapping) and name in value):
            engine.state.metrics[name] = value.item() if scalar else value
    engine.state.metrics.update({k: it for k, it in Flat.of(scores).items() if k not in scores})


def is_left_to_us(engine: Engine, handler: Callable[..., Any]) -> bool:
    """Whether `handler` must raise the exception again. With any handler for it, ignite drops one.

    The last of evalkit's does that, unless the user has a handler too.
    """
    handlers = [it for it, *_ in engine._event_handlers[Events.EXCEPTION_RAISED]]
    owners = (type(getattr(it, "__self__", None)).__module__ for it in handlers)
    return all(within(it, ("evalkit.integrations",)) for it in owners) and handlers[-1] == handler
