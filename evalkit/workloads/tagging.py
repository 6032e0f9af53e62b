"""A small multi-task morphological tagger, and the scorer for one of its tasks."""

import math
import zlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from evalkit.workloads.conllu import Sentence

NO_TAG = "_"
PADDING = -100
_BUCKETS = 1 << 13
_MOST_TASKS = 11

Tags = dict[str, list[str]]  # by task, a tag for each word of a batch
Lexicon = dict[str, set[str]]  # the tags that each word has in the training set


def tag_sets(sentences: list[Sentence]) -> dict[str, list[str]]:
    """The commonest tasks, each with its tags."""
    tokens = [token for sentence in sentences for token in sentence]
    tasks = Counter(task for token in tokens for task in token.tags).most_common(_MOST_TASKS)
    return {task: sorted({token.tags.get(task, NO_TAG) for token in tokens}) for task, _ in tasks}


def lexicon(sentences: list[Sentence], task: str) -> Lexicon:
    seen: Lexicon = {}
    for sentence in sentences:
        for token in sentence:
            seen.setdefault(token.form, set()).add(token.tags.get(task, NO_TAG))
    return seen


class Tagger(nn.Module):
    """A bidirectional LSTM over hashed words and their endings, with a head for each task."""

    def __init__(self, tags: dict[str, list[str]]) -> None:
        super().__init__()
        self.tags = tags
        self._numbers = {task: {tag: n for n, tag in enumerate(tags[task])} for task in tags}
        self.embed = nn.Embedding(_BUCKETS, 48)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.lstm = nn.LSTM(48, 64, batch_first=True, bidirectional=True)
        self.heads = nn.Linear(128, sum(map(len, tags.values())))

    def encode(self, sentences: list[Sentence]) -> dict[str, Any]:
        """A batch: the hashed pieces of each word, the numbers of its tags, and the sentences."""
        pieces = [torch.tensor([_pieces(token.form) for token in s]) for s in sentences]
        tokens = [token for sentence in sentences for token in sentence]
        numbers = [
            [known.get(token.tags.get(task, NO_TAG), PADDING) for token in tokens]
            for task, known in self._numbers.items()
        ]
        padded = nn.utils.rnn.pad_sequence(pieces, batch_first=True)
        return {"pieces": padded, "numbers": torch.tensor(numbers), "sentences": sentences}

    def forward(self, pieces: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For each task, the scores of each word."""
        states = self.lstm(self.embed(pieces).sum(2))[0][pieces[..., 0] > 0]
        return self.heads(states).split([len(tags) for tags in self.tags.values()], 1)

    def loss(self, scores: tuple[torch.Tensor, ...], numbers: torch.Tensor) -> torch.Tensor:
        pairs = zip(scores, numbers, strict=True)
        total = sum(nn.functional.cross_entropy(*pair, reduction="sum") for pair in pairs)
        return torch.as_tensor(total) / numbers.numel()

    def decode(self, scores: tuple[torch.Tensor, ...]) -> Tags:
        pairs = zip(self.tags.items(), scores, strict=True)
        return {task: [tags[n] for n in own.argmax(1).tolist()] for (task, tags), own in pairs}

    def predict(self, pieces: torch.Tensor) -> Tags:
        return self.decode(self(pieces))


def _pieces(form: str) -> list[int]:
    word = form.lower()
    parts = [word, *(f"-{word[-length:]}" for length in (1, 2, 3, 4)), f"{word[:4]}-"]
    return [1 + zlib.crc32(part.encode()) % (_BUCKETS - 1) for part in parts]


class TaskScorer:
    """Accuracy on one task: on all words, and on known, unknown and ambiguous ones."""

    GROUPS = ("all", "known", "unknown", "ambiguous")

    def __init__(self, task: str, seen: Lexicon) -> None:
        self.task = task
        self.ambiguous = {form: len(tags) > 1 for form, tags in seen.items()}
        self.reset()

    def reset(self) -> None:
        self.counts: Counter[tuple[str, bool]] = Counter()

    def update(self, predicted: Tags, sentences: list[Sentence]) -> None:
        tokens = (token for sentence in sentences for token in sentence)
        for token, guess in zip(tokens, predicted[self.task], strict=True):
            right = guess == token.tags.get(self.task, NO_TAG)
            ambiguous = self.ambiguous.get(token.form)
            self.counts["all", right] += 1
            self.counts["unknown" if ambiguous is None else "known", right] += 1
            if ambiguous:
                self.counts["ambiguous", right] += 1

    def merge(self, other: "TaskScorer") -> None:
        self.counts += other.counts

    def compute(self) -> dict[str, float]:
        totals = {
            group: self.counts[group, True] + self.counts[group, False] for group in self.GROUPS
        }
        return {
            g: self.counts[g, True] / total if total else math.nan for g, total in totals.items()
        }
