"""One validation after another."""

from evalkit.experiments.loop import Evaluation
from evalkit.experiments.result import Result


class Epochs:
    def run(self, evaluation: Evaluation) -> Result:
        return evaluation.run(None)
