"""Small Hugging Face jobs, built from a config."""

import numpy as np
import torch
import transformers as hf

from evalkit.metrics import Mean

ACCURACY = {"accuracy": Mean(lambda logits, labels: (logits.argmax(-1) == labels).double())}
TIMES = ("runtime", "per_second", "preparation_time", "_time/")


def accuracy(prediction):
    return {"accuracy": np.mean(prediction.predictions.argmax(-1) == prediction.label_ids)}


def sentences(count, seed, wrong=0):
    """The label follows the words, but for every `wrong`-th sentence. So a model overfits."""
    random = np.random.default_rng(seed)
    return [
        {
            "input_ids": random.integers(1 + at % 2 * 8, 12 + at % 2 * 8, 2 + at % 7).tolist(),
            "labels": (at + (bool(wrong) and at % wrong == 0)) % 2,
        }
        for at in range(count)
    ]


def padded(rows):
    def column(name, filler):
        values = [torch.tensor(row[name]) for row in rows]
        if not values[0].ndim:
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, True, filler)

    ids = column("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": column("labels", -100)}


def _trainer(kind, arguments, model, folder, data, options):
    options = data | options
    own = ("train_dataset", "eval_dataset", "compute_metrics", "callbacks")
    given = {
        key: options.pop(key) for key in (*own, "preprocess_logits_for_metrics") if key in options
    }
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
    usual |= {"per_device_eval_batch_size": 4, "per_device_train_batch_size": 4}
    return kind(model, arguments(str(folder), **usual | options), padded, **given)


def classifier(folder, kind=hf.Trainer, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    data = {"train_dataset": sentences(32, 0), "eval_dataset": sentences(13, 1, wrong=5)}
    model = hf.BertForSequenceClassification(config)
    return _trainer(kind, hf.TrainingArguments, model, folder, data, options)


def _copying(count):
    rows = [{**row, "labels": row["input_ids"]} for row in sentences(count, 2)]
    return {"train_dataset": rows, "eval_dataset": rows}


def language_model(folder, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    return _trainer(hf.Trainer, hf.TrainingArguments, model, folder, _copying(9), options)


def translator(folder, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    options = {"predict_with_generate": True, "generation_max_length": 9, **options}
    model = hf.T5ForConditionalGeneration(config)
    return _trainer(
        hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments, model, folder, _copying(9), options
    )


def scores(logs):
    return {name: it for name, it in logs.items() if not any(word in name for word in TIMES)}


def history(trainer):
    return [scores(it) for it in trainer.state.log_history if any("eval_" in key for key in it)]
