"""Background metrics for an ignite evaluator, in one line."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from evalkit.base.errors import InputError
from evalkit.base.libraries import within
from evalkit.data.loaders import length_of
from evalkit.distributed.equal_steps import begin_epoch, is_real
from evalkit.distributed.own_steps import for_users_steps
from evalkit.evaluation.parts.drawing import Wanted
from evalkit.evaluation.result import Result, interval_ends
from evalkit.integrations.epochs import EpochTimer, as_arguments
from evalkit.integrations.ignite.events import add_first, is_left_to_us, put_scores
from evalkit.integrations.parts import Feeder, scored
from evalkit.metrics.contract import kind_of
from evalkit.pool.evaluator import AsyncEvaluator, pool_of
from evalkit.pool.metric_set import Metrics
from evalkit.report.profile import Profile
from evalkit.timing.phases import DATA, timed


def attach(
    engine: Engine,
    metrics: Metrics,
    *,
    output_transform: Callable[[Any], Any] | None = None,
    distributed: bool = False,
    presharded: bool = False,
    **options: Any,
) -> "Attachment":
    """Score `engine.state.output` in the background, and put the results in `state.metrics`.

    They are there before any other EPOCH_COMPLETED handler runs. With `distributed`, each sample
    is scored on one rank. `presharded` says that each has its own data. Other `options`, such as
    `strategy` and `on_batch`, go to `AsyncEvaluator`. `state.validation_time` has the timings.
    `subset`, `seed`, `intervals`, `ids` and `groups` are as for `evaluate`, and hold for every run.

    A tuple output is the metrics' arguments, unless `output_transform` picks them. Under DDP, the
    step gets no batch that it would not get otherwise, and no padding within a batch. MONAI's
    handlers work as they are, but do not fill `state.metric_details`. For the timings, give a
    logger's handler `state_attributes=["validation_time"]`, from ignite 0.5.2 on.
    """
    if not isinstance(engine, Engine):
        raise InputError(f"attach() needs an ignite Engine first, not a {type(engine).__name__}.")
    wanted = Wanted.taken_from(options, is_frequent=True)
    pool = AsyncEvaluator(scored(metrics, wanted), distributed=distributed, **options)
    feeder = Feeder(wanted, distributed)
    return Attachment(engine, pool, feeder, output_transform, distributed, presharded)


class Attachment:
    """Its workers last from run to run, until `close` or until the engine is dropped."""

    def __init__(
        self,
        engine: Engine,
        pool: AsyncEvaluator,
        feeder: Feeder,
        transform: Callable[[Any], Any] | None,
        distributed: bool,
        presharded: bool,
    ) -> None:
        self.result: Result | None = None  # of the latest epoch
        self._pool, self._feeder, self._transform = pool, feeder, transform
        self._distributed, self._presharded = distributed, presharded
        modules = [kind.__module__ for kind in type(engine).__mro__]
        modules += map(kind_of, pool_of(pool).metrics.templates.values())
        self._takes_samples = any(within(module, ("monai", "ignite.metrics")) for module in modules)
        self._timer = EpochTimer()
        self._timer.timings.training_began()  # an evaluator does not know its trainer
        self._step = 0
        stops = Events.COMPLETED | Events.TERMINATE | Events.INTERRUPT
        handlers: list[tuple[Any, Any]] = [
            (Events.STARTED, self._started),
            (Events.EPOCH_STARTED, self._epoch_started),
            (Events.GET_BATCH_STARTED, lambda: self._timer.switch(DATA)),
            (Events.GET_BATCH_COMPLETED, lambda: self._timer.switch(None)),
            (Events.ITERATION_STARTED, lambda: self._timer.switch(timed.predict)),
            (Events.ITERATION_COMPLETED, self._iteration_completed),
            (stops, lambda: self._timer.end()),
            (Events.EXCEPTION_RAISED, self._failed),
        ]
        self._handles = [engine.add_event_handler(event, handler) for event, handler in handlers]
        for event, handler in (
            (Events.ITERATION_COMPLETED, lambda: self._timer.switch(None)),
            (Events.EPOCH_COMPLETED, self._epoch_completed),
        ):
            self._handles.append(add_first(engine, event, handler))

    @property
    def profiles(self) -> list[Profile]:
        """One for each epoch that the engine has run."""
        return self._timer.profiles

    def close(self) -> None:
        """Detach from the engine, and end the workers."""
        while self._handles:
            self._handles.pop().remove()
        self._timer.end()
        self._pool.close()

    def _started(self, engine: Engine) -> None:
        given, steps = engine.state.dataloader, engine.state.epoch_length
        if given is None:
            return
        part = self._feeder.drawn(given, self._presharded)
        data = for_users_steps(part, self._distributed, self._presharded)
        if data is not given:
            engine.set_data(data)
            if steps == length_of(given) or part is not given:  # or else it is the user's own
                engine.state.epoch_length = length_of(data)

    def _epoch_started(self, engine: Engine) -> None:
        self._timer.begin()
        begin_epoch(engine.state.dataloader)
        self._pool.reset()
        self._feeder.begin()
        self._step = 0

    def _iteration_completed(self, engine: Engine) -> None:
        data, output = engine.state.dataloader, engine.state.output
        if is_real(data, self._step):
            output = self._transform(output) if self._transform else output
            # MONAI turns the output into a list with a dict for each sample.
            samples = isinstance(output, list) and all(isinstance(it, Mapping) for it in output)
            args = (output,) if samples and self._takes_samples else as_arguments(output)
            self._feeder.update(pool_of(self._pool), engine.state.batch, args)
        self._step += 1

    def _epoch_completed(self, engine: Engine) -> None:
        self._timer.switch(None)
        scores = self._feeder.scores(pool_of(self._pool), allow_empty=False).metrics
        engine.state.validation_time = self._timer.finish(self._distributed)  # type: ignore[attr-defined]
        self.result = self._feeder.result(self.profiles[-1] if self.profiles else None)
        put_scores(engine, scores | interval_ends(self.result))

    def _failed(self, engine: Engine, error: BaseException) -> None:
        self._timer.end(error)
        if is_left_to_us(engine, self._failed):
            pool_of(self._pool).give_up_epoch(error)
            raise error
