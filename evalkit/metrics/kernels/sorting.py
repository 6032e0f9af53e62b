"""Scores as sorted keys, on the CPU. Keys of scores of one type compare as the scores do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.metrics.kernels import choice


def sorted_keys(scores: NDArray[Any], job: int = 0) -> NDArray[Any]:
    """Floats become integers, which search faster. It uses `scores` up, which must be contiguous.

    `job` is the size of the whole job, if this is one of its many parts.
    """
    if scores.dtype == np.float32 and (compiled := choice.compiled_for(max(job, len(scores)))):
        keys = np.empty(len(scores), np.int32)
        compiled.radix_sort(scores.view(np.int32), keys)
        return keys
    scores.sort()
    if scores.dtype.kind != "f":
        return scores
    bits = scores.view(f"i{scores.itemsize}")  # a sign and a magnitude
    return np.subtract(np.iinfo(bits.dtype).min, bits, out=bits, where=bits < 0)
