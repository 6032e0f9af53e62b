"""An instrument. `start` begins to watch, `snapshot` adds what was seen, and `stop` runs `undo`.

One that imports torch goes in `torch_instruments/`. A hook that runs inside the user's code must
catch its own errors, with `self.guarded()`.
"""

import gc
from time import perf_counter_ns

from evalkit.recording.instrument import Instrument
from evalkit.timing.phases import Phase


class Collections(Instrument):
    measures = "garbage collection"

    def start(self):
        self.times = []
        gc.callbacks.append(self.note)
        self.undo.callback(gc.callbacks.remove, self.note)

    def note(self, stage, info):
        self.times.append(perf_counter_ns())

    def snapshot(self, draft):
        lane = self.context.recorder.remote_track("garbage collector", "thread")
        for start, end in zip(self.times[::2], self.times[1::2], strict=False):
            lane.add(Phase("gc").code, start, end, end - start)
