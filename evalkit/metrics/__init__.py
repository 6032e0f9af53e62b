"""The built-in metrics. They are mergeable, so they can use every worker and rank."""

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
