"""A finding, and what the rules that make them can look at."""

from dataclasses import dataclass
from functools import cached_property

from evalkit.report.forecast import Model, is_serial
from evalkit.report.hotspots import Blame, quoted
from evalkit.report.ledger import Ledger
from evalkit.timing.record import Record

WORTH_SHARE = 0.1  # of the validation time
WORTH_SECONDS = 0.02


@dataclass(frozen=True)
class Finding:
    """Something to change. `seconds` is about the most that the change can win."""

    kind: str
    seconds: float
    message: str


class Evidence:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.ledger = Ledger(record)
        self.blame = Blame(record)

    def matters(self, seconds: float) -> bool:
        return seconds >= max(WORTH_SECONDS, WORTH_SHARE * self.ledger.validation)

    def at(self, *phases: str) -> str:
        """A clause that names the line behind most of these phases, if the sampler saw one."""
        top = self.blame.top(*phases)
        return f", most of all at {quoted(top.frame)}" if top else ""

    @cached_property
    def model(self) -> Model | None:
        return Model(self.ledger) if is_serial(self.record) and self.ledger.loop else None

    @cached_property
    def gains(self) -> dict[str, float]:
        """The seconds that each strategy is forecast to win."""
        forecast = self.model.forecast() if self.model else {}
        return {name: self.record.wall - seconds for name, seconds in forecast.items()}

    def best_strategy(self) -> str:
        """Threads unless processes are clearly better, as they are simpler to live with."""
        margin = 0.03 * self.ledger.validation
        return "process" if self.gains["process"] > self.gains["thread"] + margin else "thread"
