"""DistilBERT fills in a hidden word, in paragraphs of the reference that comes with Python."""

import random
import re
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from evalkit.base.checks import require
from evalkit.base.errors import UnavailableError
from evalkit.metrics import Mean
from evalkit.workloads.workload import Workload

MODEL = "distilbert/distilbert-base-uncased"


def paragraphs(count: int) -> list[str]:
    """Prose of mixed length, the same each time."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    prose = {" ".join(it.split()) for it in blocks if re.fullmatch(r"[A-Z][^|=>]{20,}[.:]", it)}
    return random.Random(0).sample(sorted(prose), min(count, len(prose)))


class HiddenWord(nn.Module):
    """Scores the vocabulary only where the word is hidden."""

    def __init__(self, bert: Any, mask_id: int) -> None:
        super().__init__()
        self.encoder, self.mask_id = bert.distilbert, mask_id
        layers = bert.vocab_transform, bert.activation, bert.vocab_layer_norm, bert.vocab_projector
        self.head = nn.Sequential(*layers)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return self.head(states[input_ids == self.mask_id])


def load(samples: int = 256, batch_size: int = 32, name: str = MODEL) -> Workload:
    """`name` is a DistilBERT on Hugging Face, which is downloaded once, or a folder with one."""
    transformers = require("transformers", "text")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        bert = transformers.DistilBertForMaskedLM.from_pretrained(name)
    except OSError as error:
        raise UnavailableError(
            f"{name} could not be loaded from Hugging Face. Check the network, or try a demo "
            f"that needs no download, such as --demo mri.\n{error}"
        ) from error
    choose, data = random.Random(0), []
    for ids in tokenizer(paragraphs(samples), truncation=True)["input_ids"]:
        at = choose.randrange(1, len(ids) - 1)
        hidden = [*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]
        data.append({"input_ids": hidden, "labels": ids[at]})
    collate = transformers.DataCollatorWithPadding(tokenizer)
    metrics = {
        "accuracy": Mean(lambda logits, word: (logits.argmax(1) == word).double()),
        "loss": Mean(nn.functional.cross_entropy),
    }
    steps = {
        "predict": lambda model, batch: model(batch["input_ids"], batch["attention_mask"]),
        "truth": lambda batch: batch["labels"],
    }
    loader: DataLoader[Any] = DataLoader(data, batch_size, collate_fn=collate)  # type: ignore[arg-type]
    return Workload(HiddenWord(bert, tokenizer.mask_token_id).eval(), loader, metrics, steps)
