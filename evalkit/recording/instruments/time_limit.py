"""`--stop-after`: ends the program at the next batch, once it has validated for long enough."""

from types import FrameType

from evalkit.recording.instrument import Draft, Instrument
from evalkit.recording.loop_log import TimeIsUp


class TimeLimit(Instrument):
    measures = "its time limit"

    def start(self) -> None:
        self._stopped = False
        if self.context.stop_after is not None:
            self._left = self.context.stop_after * 1e9
            self.context.on_tick.append(self._tick)

    def _tick(self, now: int, elapsed: int) -> None:
        log = self.context.log
        if log.validating:
            self._left -= elapsed
            if self._left <= 0 and self._stop not in log.before_next_batch:
                log.before_next_batch.append(self._stop)

    def _stop(self, frame: FrameType) -> None:
        if self.context.log.validating:
            self._stopped = True
            raise TimeIsUp

    def snapshot(self, draft: Draft) -> None:
        draft.fields["stopped"] = self._stopped
