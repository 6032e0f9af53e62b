import ast
import linecache
import multiprocessing
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from torch.utils.data import IterableDataset

from evalkit.base.checks import whole_number
from evalkit.base.errors import UnavailableError
from evalkit.base.system.machine import default_workers, usable_cores
from evalkit.base.torch_private import LOADER_CONTEXT
from evalkit.changes.change import Alters, Change, Job
from evalkit.data.rebuilding import loading, role_of, why_no_copy


class LoaderWorkers(Change):
    """The copy's `num_workers`.
    They do not persist. Where they are spawned, as on macOS, a script needs a `__main__` guard.
    """

    name, alters, phase, order = "loader_workers", Alters.TIMING, "data", 3

    def checked(self, value: Any) -> int:
        return whole_number(self.name, value, 0)

    @classmethod
    def why_not(cls, loader: Any) -> str:
        if reason := why_no_copy(loader):
            return reason
        if isinstance(loader.dataset, IterableDataset):
            return (
                "This loader reads an IterableDataset, which each worker might repeat. Set "
                "num_workers yourself."
            )
        return ""

    @classmethod
    def values(cls, job: Job) -> Iterable[int]:
        """Workers that are not needed cost their start, and a core."""
        most = default_workers(usable_cores())
        counts = dict.fromkeys([most, max(1, most // 2), 0])
        return [it for it in counts if it != getattr(job.loader, "num_workers", None)]

    def on_loader(self, loader: Any) -> Any:
        options: dict[str, Any] = {"num_workers": self.value, "prefetch_factor": None, "timeout": 0}
        if self.value:
            options = {"num_workers": self.value, "prefetch_factor": loader.prefetch_factor or 2}
            if not loader.num_workers:
                options[LOADER_CONTEXT] = _context()
        return loading(loader, getattr(loader, role_of(loader)), **options)

    def argument(self, framework: str, device: str) -> str:
        return f"dataloader_num_workers={self.value}" if framework == "trainer" else ""


def _context() -> Any:
    """The default one, without fixing it for the rest of the program."""
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork" and _would_run_again():
        raise UnavailableError(
            f"Loader workers start by {method!r} here, so each would run this script again. Put "
            "its work under `if __name__ == '__main__':`, or use prefetch=2 instead."
        )
    return multiprocessing.get_context(method)


def _would_run_again() -> bool:
    """Whether importing the main script would come to the line that it is at now."""
    main = vars(sys.modules["__main__"])
    file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", "")
    if file is None or name.endswith("__main__"):  # multiprocessing imports neither of these
        return False
    tops = (it for it in traceback.walk_stack(None) if it[0].f_code.co_name == "<module>")
    lines = [line for frame, line in tops if frame.f_globals is main]
    ifs = (
        it for it in ast.walk(ast.parse("".join(linecache.getlines(file)))) if type(it) is ast.If
    )
    guards = [it for it in ifs if "__name__" in ast.unparse(it.test)]
    return bool(lines) and not any(it.lineno <= lines[-1] <= (it.end_lineno or 0) for it in guards)
