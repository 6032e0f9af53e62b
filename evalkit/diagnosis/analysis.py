"""What the rules and the verdict can look at."""

from functools import cached_property

from evalkit.diagnosis.forecast import Forecaster, is_serial
from evalkit.diagnosis.hotspots import Blame
from evalkit.diagnosis.ledger import Ledger
from evalkit.timing.phases import Wait
from evalkit.timing.record import IMPORTS, Frame, Record

WORTH_SHARE = 0.1  # of the validation time
WORTH_SECONDS = 0.02


class Analysis:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.ledger = Ledger(record)
        self.blame = Blame(record)

    def matters(self, seconds: float) -> bool:
        return seconds >= max(WORTH_SECONDS, WORTH_SHARE * self.ledger.validation)

    def line_of(self, *phases: str) -> Frame | None:
        """The line with the most time in these phases, if the sampler saw one."""
        top = self.blame.top(*phases)
        return top.frame if top else None

    @cached_property
    def other_setup(self) -> float:
        """Seconds before the loop that are not scorer-init, imports or waiting."""
        ledger = self.ledger
        if ledger.loop is None:
            return 0.0
        elsewhere = ledger.spans_of(IMPORTS.phase, Wait.start.label.phase)
        excused = elsewhere["own"][elsewhere["start"] < ledger.loop[0] * 1e9].sum() / 1e9
        return max(0.0, ledger.stages()["before"] - float(excused) - ledger.seconds["scorer-init"])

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
