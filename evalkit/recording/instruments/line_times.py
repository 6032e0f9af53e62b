"""The lines of the functions that were given as `lines=`."""

from evalkit.recording.instrument import Draft, Instrument


class LineTimes(Instrument):
    measures = "line timings"

    def start(self) -> None:
        if (tracer := self.context.recorder.tracer) is not None:
            self.undo.callback(tracer.release)
            self.undo.enter_context(tracer.this_thread())

    def snapshot(self, draft: Draft) -> None:
        if (tracer := self.context.recorder.tracer) is not None:
            draft.fields["lines"] = tracer.line_times()
