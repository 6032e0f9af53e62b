"""What the rules and the verdict can look at."""

from functools import cache, cached_property

from evalkit.diagnosis.causes import Causes
from evalkit.diagnosis.culprits import Culprits
from evalkit.diagnosis.fixes import Fixes
from evalkit.diagnosis.forecast import Forecaster, is_serial
from evalkit.diagnosis.hotspots import Blame
from evalkit.diagnosis.ledger import NOT_VALIDATION, Ledger
from evalkit.diagnosis.options import Control, Options
from evalkit.timing.phases import Wait
from evalkit.timing.record import CALLER, Frame, ModelCalls, Option, Record, Sample

WORTH_SHARE = 0.1  # of the validation time
WORTH_SECONDS = 0.02


class Analysis:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.ledger = Ledger(record)
        self.blame = Blame(record)
        self.causes = Causes(self.ledger)
        self.options = Options(record)
        self.fixes = Fixes(record)
        self.culprits = Culprits(record, self.blame)
        self._culprit_in = cache(lambda *phases: self.culprits.of(self._samples_in(phases)))

    def _samples_in(self, phases: tuple[str, ...]) -> list[Sample]:
        return [it for it in self.causes.others if it.phase in phases]

    def control_of(self, *phases: str) -> Control:
        """The option that controls most of the time in these phases."""
        return self.options.of(self._samples_in(phases))

    def matters(self, seconds: float) -> bool:
        return seconds >= max(WORTH_SECONDS, WORTH_SHARE * self.ledger.validation)

    def line_of(self, *phases: str) -> Frame | None:
        """The slowest line of the slowest function in these phases, if the sampler saw one."""
        culprit = self._culprit_in(*phases)
        return culprit.line if culprit else None

    def where(self, whole: float, *phases: str) -> str:
        """A sentence that names that line, with its own part of `whole` seconds."""
        culprit = self._culprit_in(*phases)
        return culprit.sentence(whole) if culprit else ""

    def look_inside(self, *phases: str) -> str:
        """A sentence on how to see more."""
        culprit = self._culprit_in(*phases)
        if culprit is None or culprit.inside or not culprit.function.isidentifier():
            return "profile.tree() shows what is inside." if self.record.entry != "script" else ""
        return f"To time it line by line, use `{self.fixes.lines(culprit.function)}`."

    @cached_property
    def model_seconds(self) -> float:
        """On a GPU, the host only queues the model's work."""
        return max(self.ledger.time("predict", lane) for lane in (CALLER, *self.ledger.devices))

    @cached_property
    def idle_seconds(self) -> float:
        """Of the loop, in which a GPU has no work but loading. The host can win no more."""
        lanes = map(self.ledger.lane_seconds, self.ledger.devices)
        busy = (sum(it.values()) - it.get("data", 0.0) for it in lanes)
        return self.ledger.stages()["in"] - max(busy, default=0.0)

    @cached_property
    def batch_size(self) -> float:
        """The mean, or 0 if it is not known."""
        rows = self.record.batches.rows if self.record.batches else ()
        return float(rows["samples"].mean()) if len(rows) else 0.0  # type: ignore[call-overload]

    def size_of(self, calls: ModelCalls) -> tuple[int, Option | None]:
        """The batch size behind some calls, and the option that it came from."""
        if option := self.options.with_value("batch size", calls.most_rows):
            return calls.most_rows, option
        if size := max((it.batch_size for it in self.record.passes), default=0):
            plain = Option("DataLoader", "batch_size", str(size), "named")
            return size, self.options.with_value("batch size", size) or plain
        size = int(self.record.batches.rows["samples"].max(initial=0)) if self.record.batches else 0
        return size or calls.most_rows, self.options.with_value("batch size", size)

    @cached_property
    def other_setup(self) -> float:
        """Seconds before the loop that are not scorer-init, imports or waiting."""
        ledger = self.ledger
        if ledger.loop is None or self.record.passes:  # with passes, all set-up is scorer-init
            return 0.0
        elsewhere = ledger.spans_of(*NOT_VALIDATION[:-1], Wait.start.label.phase)
        excused = elsewhere["own"][elsewhere["start"] < ledger.loop[0] * 1e9].sum() / 1e9
        return max(0.0, ledger.stages()["before"] - float(excused) - ledger.seconds["scorer-init"])

    @cached_property
    def data_behind_the_gil(self) -> float:
        """Seconds of `data` in which the loop only waited for worker threads to let go of the GIL.

        The first batch shows what loading takes without them, since they have no work yet.
        """
        ledger, scoring = self.ledger, self.record.scoring
        if scoring is None or scoring.strategy != "thread" or ledger.batches < 4:
            return 0.0
        held = ledger.gil_seconds(ledger.of("data"))
        data, calls = ledger.spans_of("data"), ledger.spans_of("predict")
        if not len(calls):
            return 0.0
        alone = data["own"][data["start"] < calls["end"].min()].sum() / 1e9 * ledger.batches
        return max(0.0, held - alone) if ledger.seconds["data"] > 3 * alone else 0.0

    @cached_property
    def forecaster(self) -> Forecaster | None:
        """Only a serial run with a loop has one."""
        return Forecaster(self.ledger) if is_serial(self.record) and self.ledger.loop else None

    @cached_property
    def gains(self) -> dict[str, float]:
        """The seconds that each strategy is forecast to win."""
        forecast = self.forecaster.forecast() if self.forecaster else {}
        return {name: self.record.wall - seconds for name, seconds in forecast.items()}

    def best_strategy(self) -> str:
        """Threads unless processes are clearly better, as they are simpler to live with."""
        margin = 0.03 * self.ledger.validation
        return "process" if self.gains["process"] > self.gains["thread"] + margin else "thread"
