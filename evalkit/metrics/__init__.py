"""The built-in metrics. They are mergeable, so they can use every worker and rank.

They take tensors or NumPy arrays. Counts are int64 and sums are float64, or float32 with its
rounding error on a device that has no float64. With the `fast` extra, numba takes over large
batches on the CPU. On a GPU, `update` waits for the device only in `SurfaceDistance`, and to check
data that is shaped like masks. So there a bad label or a NaN is raised by `compute`.
"""

from evalkit.metrics.classification import Classification
from evalkit.metrics.composed import Apply, Mean, PerBatch
from evalkit.metrics.contract import Metric
from evalkit.metrics.dice import Dice
from evalkit.metrics.perplexity import Perplexity
from evalkit.metrics.ranking import AUROC, AveragePrecision
from evalkit.metrics.retrieval import Retrieval
from evalkit.metrics.surface import SurfaceDistance

__all__ = [
    "AUROC",
    "Apply",
    "AveragePrecision",
    "Classification",
    "Dice",
    "Mean",
    "Metric",
    "PerBatch",
    "Perplexity",
    "Retrieval",
    "SurfaceDistance",
]
