"""One validation after another."""

from evalkit.experiments.loop import Evaluation
from evalkit.experiments.result import Result
from evalkit.experiments.validator.snapshot import Around


class Epochs:
    def run(self, evaluation: Evaluation, around: Around) -> Result:
        with around() as more:
            result = evaluation.run(None)
        result.metrics.update(more)
        return result
