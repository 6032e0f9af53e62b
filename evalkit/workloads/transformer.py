"""A small transformer that tags Turkish words: a job where the model is the slow part."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from evalkit.metrics import Classification
from evalkit.workloads.conllu import read_conllu
from evalkit.workloads.workload import Workload, fitted, packaged

TAGS = ("ADJ", "ADP", "ADV", "CONJ", "DET", "NOUN", "NUM", "PRON", "PUNCT", "VERB", "other")
LONGEST = 128  # words
_BUCKETS, _WIDTH, _RATE = 1 << 12, 256, 0.002

Sample = dict[str, torch.Tensor]


class Transformer(nn.Module):
    """Gives scores for each word that is not padding."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_BUCKETS, _WIDTH)
        self.places = nn.Parameter(0.1 * torch.randn(LONGEST, _WIDTH))
        layer = nn.TransformerEncoderLayer(
            _WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(_WIDTH, len(TAGS))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.words(input_ids) + self.places[: input_ids.shape[1]]
        states = self.encoder(states, src_key_padding_mask=attention_mask == 0)
        return self.head(states[attention_mask == 1])


@functools.cache
def sentences(part: str) -> list[Sample]:
    """The treebank's "web" or "wiki" part. A word's id is a hash of its last four letters."""
    numbers = {tag: number for number, tag in enumerate(TAGS)}
    samples = []
    for words in read_conllu(packaged("turkish-treebanks", f"data/{part}.conllu")):
        endings = [word.form.lower()[-4:].encode() for word in words[:LONGEST]]
        ids = [1 + zlib.crc32(ending) % (_BUCKETS - 1) for ending in endings]
        tags = [numbers.get(word.tags["UPOS"], numbers["other"]) for word in words[:LONGEST]]
        samples.append({"input_ids": torch.tensor(ids), "labels": torch.tensor(tags)})
    return samples


def collate(samples: Sequence[Sample], pad_to: int | None = None) -> Sample:
    """Pads to `pad_to` words, or else to the longest sentence of the batch."""
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    ids = nn.functional.pad(ids, (0, pad_to - ids.shape[1] if pad_to else 0))
    labels = torch.cat([sample["labels"] for sample in samples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def predict(model: nn.Module, batch: Sample) -> Any:
    return model(batch["input_ids"], batch["attention_mask"])


def training_loss(model: nn.Module) -> torch.Tensor:
    """On 16 random sentences of the web part, which are cut short to keep a step quick."""
    web = sentences("web")
    chosen = (web[at] for at in torch.randint(len(web), (16,)).tolist())
    batch = collate([{key: values[:16] for key, values in it.items()} for it in chosen])
    return nn.functional.cross_entropy(predict(model, batch), batch["labels"])


def untrained() -> Transformer:
    """The same one each time. It also seeds the training that follows."""
    torch.manual_seed(0)
    return Transformer()


def train(model: nn.Module, epochs: int, steps: int) -> Iterator[int]:
    """Trains as you iterate, and gives each epoch's number when that has ended."""
    optimiser = torch.optim.Adam(model.parameters(), _RATE)

    def epoch(number: int) -> int:
        for _ in range(steps):
            optimiser.zero_grad()
            training_loss(model).backward()
            optimiser.step()
        return number

    return map(epoch, range(epochs))


def load(samples: int = 512, batch_size: int = 64, pad_to: int | None = None) -> Workload:
    """A fitted model, and Wikipedia sentences that it has not seen."""
    padding = functools.partial(collate, pad_to=pad_to)
    unseen: Any = sentences("wiki")[:samples]
    steps = {
        "predict": predict,
        "truth": lambda batch: batch["labels"],
        "count": lambda batch: len(batch["input_ids"]),
    }
    return Workload(
        fitted("transformer-1", Transformer, 200, training_loss, rate=_RATE),
        DataLoader(unseen, batch_size, collate_fn=padding),
        {"tags": Classification(len(TAGS))},
        steps,
    )
