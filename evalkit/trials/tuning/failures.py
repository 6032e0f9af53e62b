"""How a trial can fail, and what its row then says."""

import traceback

from evalkit.base.errors import is_out_of_memory
from evalkit.base.text import shortened
from evalkit.workers.failure import describe


class LongestSamplesFailed(Exception):
    pass


class Rejected(Exception):
    """A last test found other scores. The message is the trial's note."""


def note_on(error: Exception) -> str:
    where = " on the longest samples" if isinstance(error, LongestSamplesFailed) else ""
    cause = error.__cause__ if where and error.__cause__ else error
    if is_out_of_memory(cause):
        return f"It ran out of memory{where}."
    return f"It failed{where}: {shortened(describe(cause).splitlines()[0], 200)}"


def is_from_collating(error: Exception) -> bool:
    """As for samples of different shapes. A loader's worker sends its traceback as text."""
    text = "".join(traceback.format_exception(error))
    return "self.collate_fn(" in text and not is_out_of_memory(error.__cause__ or error)
