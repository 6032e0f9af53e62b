"""What the validator's process runs, and the messages that it exchanges with its owner."""

import dataclasses
from typing import Any, NamedTuple

import torch

from evalkit.base.random_state import RandomState
from evalkit.batches.arena import ArenaReader
from evalkit.batches.packing import Packed
from evalkit.experiments.loop import Evaluation
from evalkit.experiments.result import Result
from evalkit.experiments.validator.model_state import write_to
from evalkit.models.eval_mode import autocasting
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.timing.phases import Phase
from evalkit.timing.recorder import Active, Portable, Recorder
from evalkit.workers import pickling
from evalkit.workers.child import Owner
from evalkit.workers.failure import Failure
from evalkit.workers.threads import lower_priority

_LOADING = Phase("scorer-init", "loading weights")


class Setup(NamedTuple):
    evaluation: Evaluation  # its model has tensors without values
    device: torch.device


class Moment(NamedTuple):
    """What else a score depends on, as it was at `submit`."""

    attributes: dict[str, dict[str, Any]]
    random_state: RandomState
    autocasts: dict[str, torch.dtype]


class Request(NamedTuple):
    blocks: list[tuple[list[str], Packed]]  # a later one has the newer values
    moment: bytes
    record_spans: bool


class Reply(NamedTuple):
    outcome: Result | Failure
    spans: list[Portable]


def serve(owner: Owner) -> None:
    evaluation, device = owner.receive()
    lower_priority()
    evaluation.model.to(device)
    arena = ArenaReader(owner.descriptors[0]) if owner.descriptors else None
    recorder, options = Recorder(), {"strategy": evaluation.strategy, "workers": evaluation.workers}
    with AsyncEvaluator(evaluation.metrics, **options) as pool:
        evaluation = dataclasses.replace(evaluation, metrics=pool, device=device)
        while True:
            request: Request = owner.receive()
            Active.become((recorder,) if request.record_spans else ())
            try:
                outcome: Result | Failure = _validate(evaluation, request, arena)
            except (Exception, SystemExit) as error:
                outcome = Failure.of(error)
            owner.reply(Reply(outcome, recorder.drain()))
            del request, outcome


def _validate(evaluation: Evaluation, request: Request, arena: ArenaReader | None) -> Result:
    moment: Moment = pickling.loads(request.moment)
    with _LOADING:
        tensors: dict[str, Any] = {}
        for names, packed in request.blocks:
            tensors |= zip(names, (arena.open(packed) if arena else packed).leaves, strict=True)
        write_to(evaluation.model, tensors, moment.attributes)
        tensors.clear()
        if arena is not None:
            arena.still_in_use()  # it forgets its views
    moment.random_state.restore()
    with autocasting(moment.autocasts):
        return evaluation.run(None)
