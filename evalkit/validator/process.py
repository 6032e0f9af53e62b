"""What the validator's process runs, and the messages that it exchanges with its owner."""

import gc
import threading
import time
from typing import Any, NamedTuple

from evalkit.base.system.machine import queued_seconds
from evalkit.evaluation.result import Result
from evalkit.timing.phases import Phase
from evalkit.timing.recorder import Active, Portable, Recorder
from evalkit.validator.epochs import Histories, validate
from evalkit.validator.snapshot import Moment
from evalkit.validator.store import opened
from evalkit.workers import patched, pickling
from evalkit.workers.child import Owner
from evalkit.workers.failure import Failure
from evalkit.workers.settings import Settings
from evalkit.workers.threads import lower_priority

_LOADING = Phase("scorer-init", "loading weights")


class Request(NamedTuple):
    moment: bytes
    arrays: list[Any]  # the store's places of those that its pickle lacks
    histories: Histories
    settings: Settings
    record_spans: bool


class Reply(NamedTuple):
    outcome: tuple[Result, Histories] | Failure
    spans: list[Portable]
    seconds: float
    without_a_core: float  # a part of those


def serve(owner: Owner) -> None:
    owner.receive()  # nothing, since each request brings all that it needs
    lower_priority()
    recorder, settings = Recorder(), None
    owner.reply(None)  # it is ready
    while True:
        request: Request = owner.receive()
        began, queued = time.perf_counter(), _queued()
        Active.become((recorder,) if request.record_spans else ())
        try:
            if request.settings != settings:
                (settings := request.settings).apply()
            outcome: Any = _validate(request, owner.descriptors)
        except (Exception, SystemExit) as error:
            outcome = Failure.of(error)
        owner.reply(
            Reply(outcome, recorder.drain(), time.perf_counter() - began, _queued() - queued)
        )
        del request, outcome
        gc.collect()  # or two copies of the model could be on the device


def _queued() -> float:
    return queued_seconds().get(str(threading.get_native_id()), 0.0)


def _validate(request: Request, descriptors: list[int]) -> tuple[Result, Histories]:
    with _LOADING:
        patched.undo()
        moment: Moment = pickling.loads(request.moment, opened(request.arrays, descriptors))
    with moment.relived():
        return validate(moment, request.histories)
