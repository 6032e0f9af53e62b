"""A rate is not a mean of rates, so each batch is weighted by its words.

For BLEU, pass torchmetrics' SacreBLEUScore as it is.
"""

import jiwer

import evalkit
from evalkit.metrics import Mean


def words(hypotheses, references):
    return sum(len(sentence.split()) for sentence in references)


spoken = [(["the cat sat"], ["the cat sat down"]), (["hello word"], ["hello world"])]
wer = Mean(lambda hypotheses, references: jiwer.wer(references, hypotheses), weight=words)
speech = evalkit.evaluate(lambda audio: audio, spoken, {"wer": wer}, strategy="process")
print(speech.scores)
