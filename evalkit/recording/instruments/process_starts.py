"""Notes the processes that the program starts through `multiprocessing`."""

import multiprocessing.process
import sys
from collections import Counter
from threading import get_ident
from typing import Any

from evalkit.base.patches import wrapped
from evalkit.recording.instrument import Draft, Instrument
from evalkit.timing.record import Repeats, Stack


class ProcessStarts(Instrument):
    measures = "the process pools that were started"
    needs_auto = True

    def start(self) -> None:
        self._starts: Counter[tuple[Stack, str]] = Counter()
        self.undo.enter_context(wrapped(multiprocessing.process.BaseProcess, "start", self._wrap))

    def _wrap(self, original: Any) -> Any:
        def start(process: Any) -> Any:
            log = self.context.log
            if get_ident() == log.thread and not log.busy:  # a DataLoader's have their own finding
                self._note(process)
            return original(process)

        return start

    def _note(self, process: Any) -> None:
        with self.guarded():
            stacks = self.context.stacks
            method = getattr(process, "_start_method", None) or multiprocessing.get_start_method(
                True
            )
            stack = stacks.down_to_the_user(stacks.walk(sys._getframe(2)).stack)
            self._starts[stack, str(method or multiprocessing.get_all_start_methods()[0])] += 1

    def snapshot(self, draft: Draft) -> None:
        starts = list(self._starts.items())
        draft.repeats += [Repeats("process", stack, how, n, n - 1) for (stack, how), n in starts]
