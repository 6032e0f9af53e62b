"""The validator in the process that owns it: what is pending, and what has come of the rest."""

import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from evalkit.base.errors import BackgroundError, EvalkitWarning, InputError
from evalkit.base.system.machine import free_memory
from evalkit.changes.eval_mode import device_of
from evalkit.evaluation.result import Result
from evalkit.timing.phases import Wait
from evalkit.validator.driver import Driver, Job
from evalkit.validator.epochs import members_of, validate
from evalkit.validator.result import StepResult
from evalkit.validator.snapshot import Task, pickled
from evalkit.validator.tally import Tally
from evalkit.workers.processes import POLL

_MANY_UNREAD = 8
_HEAD_START = 4  # steps
_HEAD_START_MEMORY = 0.1  # of what is free


class Local:
    """With a head start, training does not wait for the process to start.

    The steps that it submits meanwhile do not count as pending. That ends once the validator has
    caught up, and step by step if it does not.
    """

    def __init__(self, max_pending: int, head_start: bool) -> None:
        self.tally = Tally()
        self._max_pending, self._head_start = max_pending, _HEAD_START if head_start else 0
        self._early = 0  # steps that were submitted before the process was ready
        self._outcomes: deque[StepResult | BackgroundError] = deque()
        self._warned = False
        self._driver: Driver | None = None

    def start(self, task: Task, threads: int) -> None:
        if task.device.type != "cpu" and task.device == device_of(task.evaluation.model):
            self.tally.shared_device = str(task.device)
        self._driver = Driver(task, threads, self._deliver, self.tally)
        self._driver.start()
        fit = _HEAD_START_MEMORY * free_memory() // max(self._driver.bytes_per_step, 1)
        self._head_start = min(self._head_start, int(fit))

    def _deliver(self, job: Job, outcome: Result | BackgroundError) -> None:
        failed = isinstance(outcome, BackgroundError)
        self._outcomes.append(outcome if failed else StepResult.of(outcome, job.step, job.weights))  # type: ignore[arg-type]

    def submit(self, step: Any, task: Callable[[], Task], may_skip: bool) -> bool:
        assert self._driver is not None
        not_taken = f"Step {step} was not taken, so submit it again."
        self._raise_a_failure(not_taken)
        if may_skip and self._driver.pending >= self._max_pending:
            self.tally.skipped += 1
            return False
        if not self._driver.pending:
            self._early = 0
        elif self._driver.is_ready and self._driver.pending >= self._max_pending + self._early:
            self._early = max(self._early - 1, 0)  # validation sets the pace, so a queue is no use
        self._wait_for_at_most(self._max_pending + self._early - 1)
        self._raise_a_failure(not_taken)
        if not self._driver.is_ready:
            self._early = min(self._early + 1, self._head_start)
        self._validate(step, task(), self._driver)
        if len(self._outcomes) >= self._max_pending + _MANY_UNREAD and not self._warned:
            self._warned = True
            warnings.warn(
                f"{len(self._outcomes)} results have not been read, and each holds a copy of the "
                "weights. Call validator.finished() in the training loop.",
                EvalkitWarning,
                stacklevel=5,
            )
        return True

    def _validate(self, step: Any, task: Task, driver: Driver) -> None:
        began = time.perf_counter()
        with Wait.weights:
            try:
                moment, arrays = pickled(task)
            except InputError as error:  # training has added something, such as an open file
                message = f"Training waits for this validation. {error}"
                warnings.warn(message, EvalkitWarning, stacklevel=6)
                weights = driver.weights_of(task.as_given)
            else:
                driver.submit(step, task, moment.data, arrays)
                self.tally.copying += time.perf_counter() - began
                return
        self._wait_for_at_most(0)
        before = driver.memory.of(members_of(task.evaluation.metrics))
        result, driver.memory.histories = validate(task, before)
        self._outcomes.append(StepResult.of(result, step, weights))

    def try_out(self, task: Task) -> dict[str, Any] | None:
        """Its scores, or None if it fails. It leaves no result, and the metrics forget it."""
        assert self._driver is not None
        try:
            moment, arrays = pickled(task)
            self._driver.submit("0, a trial", task, moment.data, arrays)
        except InputError:  # as for a lazy layer, which training has yet to run
            return None
        self._wait_for_at_most(0)
        outcome, self._driver.memory.histories = self._outcomes.pop(), {}
        return None if isinstance(outcome, BackgroundError) else outcome.metrics

    def finished(self) -> list[StepResult]:
        """A failure is raised once the results before it have been given."""
        if self._driver is not None:
            self._driver.output.show()
        results = []
        while self._outcomes and isinstance(self._outcomes[0], StepResult):
            results.append(self._outcomes.popleft())
        if not results and self._outcomes and isinstance(self._outcomes[0], BackgroundError):
            raise self._outcomes.popleft()  # type: ignore[misc]
        return results  # type: ignore[return-value]

    def drain(self) -> None:
        self._wait_for_at_most(0)
        self._raise_a_failure()

    def unreported(self) -> BackgroundError | None:
        return next((it for it in list(self._outcomes) if isinstance(it, BackgroundError)), None)

    def _raise_a_failure(self, remark: str = "") -> None:
        """The results around it stay, for `finished`."""
        if (failure := self.unreported()) is not None:
            self._outcomes.remove(failure)
            if remark:
                failure.args = (f"{failure}\n{remark}",)
            raise failure

    def _wait_for_at_most(self, count: int) -> None:
        if (driver := self._driver) is None:
            return
        if driver.pending > count:
            began = time.perf_counter()
            with Wait.validator:
                while driver.pending > count:
                    driver.output.show()
                    driver.progress.wait(POLL)
            self.tally.waiting += time.perf_counter() - began
        driver.output.show()

    def stop(self) -> None:
        if self._driver is not None:
            self._driver.stop()
            self._driver = None
