"""Two ordinary training runs, each with 40 evenly spaced checkpoints. They are kept in the cache.

Both use AdamW, with a learning rate that warms up and then falls to 0, as Trainer's does.
"""

import itertools
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from evalkit.metrics import Classification
from evalkit.workloads import mri
from evalkit.workloads.conllu import read_conllu
from evalkit.workloads.workload import packaged

COUNT = 40
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalkit"


class Run(NamedTuple):
    title: str
    model: nn.Module
    files: dict[str, Path]
    loader: Any
    metrics: dict[str, Any]
    monitor: str


def trained(name, model, loader, epochs, rate):
    files = {f"checkpoint-{n + 1}": CACHE / name / f"{n + 1}.pt" for n in range(COUNT)}
    if all(it.exists() for it in files.values()):
        return files
    (CACHE / name).mkdir(parents=True, exist_ok=True)
    steps = epochs * len(loader) // COUNT * COUNT
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for file in files.values():
        for inputs, target in itertools.islice(batches, steps // COUNT):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), target).backward()
            optimiser.step()
            schedule.step()
        torch.save(model.state_dict(), file)
    return files


class Tagger(nn.Module):
    """A convolution over each word's letters, and two BiLSTM layers over the words."""

    def __init__(self, tags):
        super().__init__()
        self.letters, self.spelling = nn.Embedding(256, 48, 0), nn.Conv1d(48, 256, 5, padding=2)
        self.context = nn.LSTM(256, 192, 2, bidirectional=True, dropout=0.3)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(384, tags)

    def forward(self, letters):
        words = pack_padded_sequence(letters, letters.any(2).sum(1), True, False)
        spelt = self.spelling(self.letters(words.data).mT).relu().amax(2)
        seen = self.context(words._replace(data=self.dropout(spelt)))[0]
        return self.head(self.dropout(pad_packed_sequence(seen, True)[0])).mT


def padded(sentences):
    letters, tags = zip(*sentences, strict=True)
    return pad_sequence(letters, True), pad_sequence(tags, True, -100)


def tagger(train=None, dev=None):
    """Parts of speech in any two CoNLL-U files, or else in Turkish web and wiki text."""
    files = [
        given or packaged("turkish-treebanks", f"data/{name}.conllu")
        for given, name in ((train, "web"), (dev, "wiki"))
    ]
    sets = [read_conllu(it) for it in files]
    tags = sorted({word.tags["UPOS"] for it in sets for sentence in it for word in sentence})

    def encoded(sentence):
        letters = [list(f"<{it.form}>".encode()[-20:].rjust(20, b"\0")) for it in sentence]
        return torch.tensor(letters), torch.tensor([tags.index(it.tags["UPOS"]) for it in sentence])

    examples, unseen = ([encoded(sentence) for sentence in it] for it in sets)
    torch.manual_seed(0)
    model, name = Tagger(len(tags)), f"bilstm-{zlib.crc32(repr(sets[0]).encode())}"
    saved = trained(name, model, DataLoader(examples, 32, True, collate_fn=padded), 10, 3e-3)
    title = f"BiLSTM tagger, accuracy on {len(unseen):,} sentences"
    loader, metrics = DataLoader(unseen, 32, collate_fn=padded), Classification(len(tags), -100)
    return Run(title, model, saved, loader, {"tags": metrics}, "tags/accuracy")


def block(given, made):
    layers = (
        (nn.Conv2d(it, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()) for it in (given, made)
    )
    return nn.Sequential(*itertools.chain(*layers))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = block(1, 16), block(16, 32), block(48, 16)
        self.head = nn.Conv2d(16, mri.CLASSES, 1)

    def forward(self, image):
        fine = self.first(image)
        coarse = self.middle(nn.functional.max_pool2d(fine, 2))
        both = torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1)
        return self.head(self.last(both))


def segmenter():
    """Grey and white matter in noisy tiles of a brain MRI: the back of the head, and the rest."""
    torch.manual_seed(0)
    image, labels = mri._volumes()
    volumes = (image + 0.2 * torch.randn(image.shape), labels.long())

    def tiles(part):
        images, masks = (it[:, part].unfold(0, 32, 32).unfold(2, 32, 32) for it in volumes)
        images, masks = images.flatten(0, 2), masks.flatten(0, 2)
        has_brain = masks.flatten(1).any(1)
        return TensorDataset(images[has_brain, None], masks[has_brain])

    model, unseen = UNet(), tiles(slice(80, None))
    saved = trained("unet", model, DataLoader(tiles(slice(80)), 16, True), 12, 3e-3)
    title, metrics = f"U-Net, mIoU on {len(unseen):,} tiles", {"tissue": Classification(3)}
    return Run(title, model, saved, DataLoader(unseen, 32), metrics, "tissue/iou")
