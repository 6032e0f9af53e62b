"""One validation of the tagger in two forms with identical scores. Neither knows of evalkit.

The default data is the Turkish Web Treebank (Google Research), from `turkish-treebanks`.
"""

import hashlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from evalkit.base.system.files import StrPath
from evalkit.workloads.conllu import Sentence, read_conllu
from evalkit.workloads.tagging import NO_TAG, Tagger, TaskScorer, lexicon, tag_sets
from evalkit.workloads.workload import Workload, fitted, packaged


@dataclass(frozen=True, repr=False)
class Job:
    model: Tagger
    train_file: Path
    dev: list[Sentence]
    train_size: int | None = None  # how many sentences of the file count

    def sized(self, *, train: int | None = None, dev: int | None = None) -> "Job":
        """The same model with the first sentences of each set."""
        return Job(self.model, self.train_file, self.dev[:dev], train or self.train_size)

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self.dev, batch_size=32, collate_fn=self.model.encode)  # type: ignore[arg-type]

    def scorers(self) -> dict[str, TaskScorer]:
        """A scorer for each task, from one reading of the training file."""
        train = read_conllu(self.train_file, self.train_size)
        return {task: TaskScorer(task, lexicon(train, task)) for task in self.model.tags}

    @torch.no_grad()
    def sentence_counts(self, task: str) -> list[tuple[int, int]]:
        """For each dev sentence, the words that the model tags rightly, and all its words."""
        counts = []
        for batch in self.loader():
            guesses = iter(self.model.predict(batch["pieces"])[task])
            for sentence in batch["sentences"]:
                right = sum(next(guesses) == token.tags.get(task, NO_TAG) for token in sentence)
                counts.append((right, len(sentence)))
        return counts

    def workload(self) -> Workload:
        steps = {
            "predict": lambda model, batch: model.predict(batch["pieces"]),
            "truth": lambda batch: batch["sentences"],
            "count": lambda batch: len(batch["sentences"]),
        }
        return Workload(self.model, self.loader(), self.scorers, steps)


class Scorer(TaskScorer):
    """Finds out for itself which words are known, by reading the training file."""

    def __init__(self, task: str, train_file: Path, limit: int | None = None) -> None:
        super().__init__(task, lexicon(read_conllu(train_file, limit), task))


@torch.no_grad()
def validate(job: Job) -> dict[str, Any]:
    """The slow form."""
    model, scorers, losses = job.model, {}, []
    for task in model.tags:
        scorers[task] = Scorer(task, job.train_file, job.train_size)
    for batch in job.loader():
        losses.append(model.loss(model(batch["pieces"]), batch["numbers"]).item())
        predicted = model.predict(batch["pieces"])
        for scorer in scorers.values():
            scorer.update(predicted, batch["sentences"])
    return {"loss": statistics.mean(losses), **{t: s.compute() for t, s in scorers.items()}}


@torch.no_grad()
def validate_fixed(job: Job) -> dict[str, Any]:
    """Reads the training file once, and runs the model once for each batch."""
    model, losses = job.model, []
    scorers = job.scorers()
    for batch in job.loader():
        scores = model(batch["pieces"])
        losses.append(model.loss(scores, batch["numbers"]).item())
        predicted = model.decode(scores)
        for scorer in scorers.values():
            scorer.update(predicted, batch["sentences"])
    return {"loss": statistics.mean(losses), **{t: s.compute() for t, s in scorers.items()}}


def load(train: StrPath | None = None, dev: StrPath | None = None) -> Job:
    """A fitted tagger and its data: any two CoNLL-U files, or else Turkish web and wiki text."""
    train_file = Path(train or packaged("turkish-treebanks", "data/web.conllu"))
    unseen = (
        read_conllu(dev)
        if dev
        else read_conllu(packaged("turkish-treebanks", "data/wiki.conllu"), 600)
    )
    sentences = read_conllu(train_file)

    def loss(model: Tagger) -> torch.Tensor:
        batch = model.encode([sentences[n] for n in torch.randint(len(sentences), (32,)).tolist()])
        return model.loss(model(batch["pieces"]), batch["numbers"])

    name = f"tagger-1-{hashlib.sha256(repr(sentences).encode()).hexdigest()[:16]}"
    tags = tag_sets(sentences)
    return Job(fitted(name, lambda: Tagger(tags), 150, loss), train_file, unseen)
