"""Tagging, generation and retrieval."""

import random
import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence

from codebases import FETCH, Case, in_bf16


def padded(samples):
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {key: pad_sequence([it[key] for it in samples], True, fills[key]) for key in samples[0]}


def tokens(length):
    return {
        "input_ids": torch.randint(2, 2000, (length,)),
        "attention_mask": torch.ones(length).long(),
    }


def settings(kind, **options):
    return kind(tempfile.gettempdir(), disable_tqdm=True, report_to=[], use_cpu=True, **options)


def trainer_tagging(sentences=160):
    import transformers as hf
    from seqeval.metrics import f1_score

    tags = ["O", "B-X", "I-X"]
    config = hf.BertConfig(
        vocab_size=2000,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        num_labels=3,
    )
    lengths = [min(400, 4 + int(random.lognormvariate(3, 0.9))) for _ in range(sentences)]
    data = [{**tokens(n), "labels": torch.randint(3, (n,))} for n in lengths]

    def score(result):
        pairs = [*zip(result.label_ids, result.predictions.argmax(-1), strict=True)]
        true = [[tags[it] for it in row[row >= 0]] for row, _ in pairs]
        return {"f1": f1_score(true, [[tags[it] for it in got[row >= 0]] for row, got in pairs])}

    model = hf.BertForTokenClassification(config)
    options = settings(hf.TrainingArguments, per_device_eval_batch_size=32)
    trainer = hf.Trainer(model, options, padded, eval_dataset=data, compute_metrics=score)
    by_length = sorted(data, key=lambda it: len(it["input_ids"]))
    return Case(
        trainer.evaluate,
        {"padding": lambda: trainer.evaluate(by_length), "precision": in_bf16(trainer.evaluate)},
        {"data": FETCH, "predict": [(model, "forward")], "compute": [(trainer, "compute_metrics")]},
    )


def trainer_generation():
    import transformers as hf

    config = hf.T5Config(
        vocab_size=2000,
        d_model=256,
        d_kv=32,
        d_ff=1024,
        num_layers=4,
        num_decoder_layers=2,
        decoder_start_token_id=0,
    )
    data = [{**tokens(384), "labels": torch.randint(2, 2000, (6,))} for _ in range(16)]
    model = hf.T5ForConditionalGeneration(config)
    options = settings(
        hf.Seq2SeqTrainingArguments,
        predict_with_generate=True,
        generation_max_length=6,
        per_device_eval_batch_size=4,
    )
    trainer = hf.Seq2SeqTrainer(
        model, options, padded, eval_dataset=data, compute_metrics=lambda _: {}
    )
    unlabelled = [tokens(384) for _ in data]
    return Case(
        trainer.evaluate,
        {
            "double-forward": lambda: trainer.evaluate(unlabelled),
            "precision": in_bf16(trainer.evaluate),
        },
        {"data": FETCH, "predict": [(model, "forward"), (model, "generate")]},
    )


def sentence_transformers_retrieval():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.evaluation import InformationRetrievalEvaluator

    words = ["river", "stone", "market", "winter", "engine", "garden", "letter", "bridge"]
    texts = {str(n): " ".join(random.choices(words, k=random.randint(20, 40))) for n in range(300)}
    queries = {str(n): texts[str(n)][:30] for n in range(30)}
    evaluator = InformationRetrievalEvaluator(queries, texts, {it: {it} for it in queries})
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    def run():
        return evaluator(model)

    return Case(run, {"precision": in_bf16(run)}, {"predict": [(model, "encode")]})
