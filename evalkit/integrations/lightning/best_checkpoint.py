"""The checkpoint of a run's best weights. A run only ever deletes a file that it wrote itself."""

import contextlib
import functools
import json
import os
import uuid
from collections.abc import Callable
from typing import Any

import fsspec

from evalkit.experiments.validator.result import StepResult
from evalkit.integrations.best_so_far import BestSoFar, unused

_KEYS = ("score", "step", "path", "since")


class BestCheckpoint:
    """Lightning's own checkpoints are written before their step's score has come.

    So the state in them names a note, which is kept up to date beside the best weights.
    """

    def __init__(self, best: BestSoFar, dirpath: str | os.PathLike[str] | None) -> None:
        self._best, self._dirpath = best, dirpath
        self._folder = self._note = self._written = ""

    def state(self) -> dict[str, Any]:
        return {key: getattr(self._best, key) for key in _KEYS} | {"note": self._note}

    def load(self, state: dict[str, Any]) -> None:
        with contextlib.suppress(OSError, ValueError):
            if note := self._found(state.get("note", "")):
                with fsspec.open(note) as file:
                    later = json.load(file)
                state = state if later["path"] == state["path"] else later
        vars(self._best).update({key: state[key] for key in _KEYS})
        self._best.path = self._found(state["path"])
        if not self._best.path:  # a score is of no use without its weights
            self._best.forget()

    def _found(self, path: str) -> str:
        """Also if the folder has been moved, and is now `dirpath`."""
        if path and self._dirpath and not _exists(path):
            path = os.path.join(self._dirpath, os.path.basename(path))
        return path if path and _exists(path) else ""

    def begin(self, trainer: Any) -> None:
        if self._best.monitor is None:
            return
        if not trainer.global_step:  # the same callback in another run
            self._best.forget()
            self._best.path = self._written = ""
        root = trainer.log_dir or trainer.default_root_dir
        folder = os.fspath(self._dirpath or os.path.join(root, "checkpoints"))
        self._folder = folder if "://" in folder else os.path.abspath(folder)
        self._note = os.path.join(self._folder, f".best-{uuid.uuid4().hex[:12]}.json")
        state = trainer.strategy.broadcast(self.state())  # only rank 0 need see the files
        self._note = state.pop("note")
        vars(self._best).update(state)
        connector = trainer._checkpoint_connector  # for good, as tests come after `fit`
        parse = functools.partial(type(connector)._parse_ckpt_path, connector)
        connector._parse_ckpt_path = functools.partial(self._parse, trainer, parse)

    def save(self, trainer: Any, result: StepResult, epoch: int) -> None:
        """The optimiser has moved on, so its state is left out."""
        path = unused(os.path.join(self._folder, f"best-step={result.step}.ckpt"), _exists)
        self._best.path = path = trainer.strategy.broadcast(path)
        if result.weights is None or not trainer.is_global_zero:
            return
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        state_dict = checkpoint["state_dict"]  # `on_save_checkpoint` may have dropped some keys
        state_dict.update({key: it for key, it in result.weights.items() if key in state_dict})
        checkpoint |= {"epoch": epoch, "global_step": result.step}
        trainer.strategy.save_checkpoint(checkpoint, path)
        with fsspec.open(self._note, "w") as file:
            json.dump(self.state(), file)
        if self._written:
            trainer.strategy.remove_checkpoint(self._written)
        self._written = path

    def end(self, trainer: Any) -> None:
        """A spawned rank ends with `fit`, and Lightning hands this one path back to its parent."""
        is_spawned = hasattr(trainer.strategy.launcher, "_start_method")
        if is_spawned and trainer.checkpoint_callback and self._is_the_best_for(trainer):
            trainer.checkpoint_callback.best_model_path = self._best.path

    def _parse(
        self, trainer: Any, parse: Callable[..., Any], stage: Any, path: Any, **models: bool
    ) -> Any:
        """Lightning would take "best" from a ModelCheckpoint that only keeps the last weights."""
        by_default = path is None and models["model_connected"] and not models["model_provided"]
        if (path == "best" or by_default) and stage != "fit" and self._is_the_best_for(trainer):
            return self._best.path
        return parse(stage, path, **models)

    def _is_the_best_for(self, trainer: Any) -> bool:
        return bool(self._best.path) and not getattr(trainer.checkpoint_callback, "monitor", None)


def _exists(path: str) -> bool:
    system, inside = fsspec.url_to_fs(path)
    return system.exists(inside)
