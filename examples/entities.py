"""A Hugging Face model with dict batches, scored with seqeval's entity F1.

Decoding runs in the workers, and the final score sees every sentence. It downloads the model.
"""

import torch
from seqeval.metrics import f1_score
from transformers import AutoModelForTokenClassification, AutoTokenizer

import evalkit
from evalkit.metrics import PerBatch

name = "dslim/bert-base-NER"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForTokenClassification.from_pretrained(name)
tags = model.config.id2label
examples = [("Paris is in France", "B-LOC O O B-LOC"), ("She joined Siemens", "O O B-ORG")]


def collate(rows):
    words = [text.split() for text, _ in rows]
    inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    starts = [[inputs.word_ids(n).index(w) for w in range(len(row))] for n, row in enumerate(words)]
    return {"inputs": inputs, "starts": starts, "tags": [labels.split() for _, labels in rows]}


def decode(output, truth):
    rows = zip(output.logits.argmax(-1), truth["starts"], truth["tags"], strict=True)
    return [(true, [tags[n] for n in row[starts].tolist()]) for row, starts, true in rows]


def entity_f1(batches):
    return f1_score(*map(list, zip(*(pair for batch in batches for pair in batch), strict=True)))


ner = evalkit.evaluate(
    model,
    torch.utils.data.DataLoader(examples, batch_size=2, collate_fn=collate),
    {"f1": PerBatch(decode, reduce=entity_f1)},
    predict=lambda model, batch: model(**batch["inputs"]),
    truth=lambda batch: {"starts": batch["starts"], "tags": batch["tags"]},
    strategy="process",
)
print(ner.scores)
