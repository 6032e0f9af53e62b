"""`faster()`: puts the hooks in for one block, and shows what came of it."""

import contextlib
import dataclasses
import sys
from types import FrameType
from typing import TYPE_CHECKING

from evalkit.base.errors import InputError
from evalkit.base.system.frames import outside_contextlib
from evalkit.base.versions import check_versions
from evalkit.changes.catalog.skip_padding import padding_in
from evalkit.changes.change import Job
from evalkit.changes.settings import Loop, Settings, changes_in, checked_settings
from evalkit.report import faster as view
from evalkit.report.dataframes import frame
from evalkit.report.shown import Shown
from evalkit.report.table import Page
from evalkit.timing.record import Applied
from evalkit.trials.faster.calls import Live
from evalkit.trials.faster.ledger import Ledger
from evalkit.trials.faster.router import Router
from evalkit.trials.faster.scene import Pass, Scene

if TYPE_CHECKING:
    from pandas import DataFrame


def faster(settings: Settings | None = None) -> "Run":
    """Speed up the validation in a `with` block, and leave its scores and its training the same.

    Each change is first tried on the program's own calls, beside the plain way. `settings` adds
    those that only the scores can vouch for. `tune(validate).settings` has checked them.

    Changes that round differently go only to code that scores the outputs and can reach no
    training. An optimiser, an estimator or a module of yours that is not imported yet counts as
    training. So in a program that trains, pass the settings of `tune`, even if it found none to
    add: they allow every change in the loops that it ran. If training begins unforeseen after a
    loop has had rounded outputs, the run stops with an `EvalkitError`.

    `Settings` that you write yourself hold for every function that is named for validation. As with
    an edit, a loop that averages its batches' means, or stops after some number of batches, then
    gives another score. Lightning and ignite get a `batch_size` only from `tune`.

    After `keep_memory`, glibc's thresholds for mapping and trimming stay at 32 and 64 MB.
    """
    return Run(checked_settings(settings))


class Run(Shown):
    """What `faster` has done so far. Print it, or show it in a notebook."""

    _running, _foresees = False, True

    def __init__(self, settings: Settings, owner: FrameType | None = None) -> None:
        """`owner` runs the program, if that is not the frame with the `with` statement."""
        check_versions("torch")  # `--faster` comes straight here
        self._settings, self._owner, self._ledger = settings, owner, Ledger()
        self._undo: contextlib.ExitStack | None = None

    def __enter__(self) -> "Run":
        if self._undo is not None or Run._running:
            raise InputError("faster() is running already, or has ended. Use one block at a time.")
        owner, self._owner = self._owner or sys._getframe(1), None
        self._scene = Scene(outside_contextlib(owner), self._settings.checked_in, self._foresees)
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, Run, "_running", False)
            undo.callback(self._scene.close)
            Run._running = True
            undo.enter_context(self._router().routing())
            self._undo = undo.pop_all()
        return self

    def _router(self) -> Router:
        return Router(self._scene, self._ledger, changes_in(self._settings), searches=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._undo is not None
        self._undo.close()
        if self._ledger.error is not None and (error is None or isinstance(error, SystemExit)):
            raise self._ledger.error

    @property
    def table(self) -> "DataFrame":
        """A row for each change to each model and loader, with those that were not used."""
        fields = [it for it in Applied.__struct_fields__ if it != "kind"]
        changes = view.in_order(self._ledger.so_far())
        return frame([[getattr(it, name) for name in fields] for it in changes], fields)

    def _page(self) -> Page:
        done = self._ledger.so_far()
        rest = "To see what is left to win, use python -m evalkit.profile --faster."
        return Page(view.verdict_of(done), view.tables(done), footnotes=[rest])


class Rehearsal(Run):
    """For `tune`. It makes only the changes of its settings, and notes what it meets."""

    _foresees = False  # the user has said that the function validates
    job: Job | None = None  # of the loop with the most samples

    def _router(self) -> Router:
        router = Router(self._scene, self._ledger, changes_in(self._settings), searches=False)
        router.on_a_call = self._note
        return router

    def _note(self, live: Live, now: Pass | None) -> None:
        is_padded = padding_in(live.inputs) or (self.job and self.job.length)
        size, batches = (now.batch_size, now.fetched + now.left) if now else (0, 0)
        if self.job is None or size * batches >= self.job.samples:
            self.job = Job(live.model, live.device, None, size, size * batches, None, live.seconds)
        self.job = dataclasses.replace(self.job, length=len if is_padded else None)

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(self._scene.loops)

    def why_unused(self) -> str:
        """Why a change of the settings was not made."""
        changes = self._ledger.so_far().changes
        used = {it.change for it in changes if it.status == "kept"}
        unused = [it for it in changes_in(self._settings) if str(it) not in used]
        notes = (it.note for it in changes if it.status != "kept")
        return next(notes, f"No loop could take {unused[0]}.") if unused else ""
