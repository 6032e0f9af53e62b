"""Five libraries from as many fields, each with its own validation loop."""

import atexit
import copy
import functools
import multiprocessing
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from codebases import FETCH, Case, in_bf16

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def folder():
    path = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def start_workers_as_usual():
    """A spawned process, as each case has, would spawn its loaders' workers too."""
    multiprocessing.set_start_method(None, force=True)


def save_photo(path, width, height):
    """Smooth colours with some grain, which compress about as a photograph does."""
    colours = Image.fromarray(torch.randint(240, (12, 12, 3), dtype=torch.uint8).numpy())
    grain = torch.randint(12, (height, width, 3), dtype=torch.uint8).numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.array(colours.resize((width, height))) + grain).save(path)


def length(median):
    return min(6 * median, 2 + int(median * random.lognormvariate(0, 0.6)))


def sentence(median):
    words = ["river", "stone", "market", "winter", "engine", "garden", "letter", "bridge"]
    return " ".join(random.choices(words, k=length(median)))


def speechbrain_transcription():
    import speechbrain as sb
    from speechbrain.decoders import S2STransformerBeamSearcher
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
    from speechbrain.utils.metric_stats import ErrorRateStats

    class Recogniser(sb.Brain):
        def on_stage_start(self, stage, epoch):
            self.errors = ErrorRateStats()

        def compute_forward(self, batch, stage):
            (sound, lengths), parts = batch.sound, self.modules
            encoded, decoded = parts.asr(parts.front(sound), batch.tokens.data[:, :-1], lengths)
            return parts.head(decoded), self.hparams.search(encoded, lengths)[0]

        def compute_objectives(self, predictions, batch, stage):
            (logits, found), tokens = predictions, batch.tokens.data[:, 1:]
            self.errors.append(batch.id, found, [it[it > 0].tolist() for it in tokens])
            return nn.functional.cross_entropy(logits.mT, tokens, ignore_index=0)

        def on_stage_end(self, stage, loss, epoch):
            self.wer = self.errors.summarize("WER")

    convolutions = ConvolutionFrontEnd(
        (8, 10, 80), 2, 1, (64, 32), (3, 3), (2, 2), residuals=(0, 0)
    )
    parts = {
        "front": nn.Sequential(Fbank(n_mels=80), convolutions),
        "asr": TransformerASR(5000, 640, 144, 4, 12, 4, 1024, normalize_before=True, causal=False),
        "head": sb.nnet.linear.Linear(5000, input_size=144),
    }
    data = [
        {"id": str(n), "sound": torch.randn(4000 * size), "tokens": torch.randint(3, 5000, (size,))}
        for n, size in enumerate(length(8) for _ in range(12))
    ]
    by_length = sorted(data, key=lambda it: len(it["sound"]))

    def evaluation(beams=10, size=4, samples=data):
        # Random weights never end a sentence, so the search stops at a transcript's usual length.
        search = S2STransformerBeamSearcher(
            [parts["asr"], parts["head"]],
            bos_index=1,
            eos_index=2,
            min_decode_ratio=0,
            max_decode_ratio=0.16,
            beam_size=beams,
        )
        brain = Recogniser(parts, hparams={"search": search}, run_opts={"device": "cpu"})
        loader = DataLoader(samples, size, collate_fn=sb.dataio.batch.PaddedBatch)
        return lambda: brain.evaluate(loader, progressbar=False)

    run = evaluation()
    return Case(
        run,
        {
            "slow-layer": evaluation(beams=1),
            "padding": evaluation(samples=by_length),
            "small-batches": evaluation(size=12),
            "large-batches": evaluation(size=1),
            "precision": in_bf16(run),
        },
        {"data": FETCH, "predict": [(Recogniser, "compute_forward")]},
        {"slow-layer": "beam_size", "small-batches": "batch_size", "large-batches": "batch_size"},
    )


def pytorch_forecasting_transformer():
    import lightning
    import pandas as pd
    from lightning.pytorch.loggers import TensorBoardLogger
    from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet

    rows = [(str(shop), day, random.gammavariate(2, 9)) for shop in range(160) for day in range(60)]
    data = TimeSeriesDataSet(
        pd.DataFrame(rows, columns=["shop", "day", "sales"]),
        "day",
        "sales",
        ["shop"],
        max_encoder_length=24,
        max_prediction_length=6,
        static_categoricals=["shop"],
        time_varying_known_reals=["day"],
        time_varying_unknown_reals=["sales"],
        target_normalizer=GroupNormalizer(groups=["shop"], transformation="softplus"),
        add_relative_time_idx=True,
        add_target_scales=True,
        add_encoder_length=True,
    )
    drawing, plain = (
        TemporalFusionTransformer.from_dataset(data, log_interval=it) for it in (10, -1)
    )
    plain.load_state_dict(drawing.state_dict())
    trainer = lightning.Trainer(
        accelerator="cpu", logger=TensorBoardLogger(folder()), enable_progress_bar=False
    )
    stored = list(data.to_dataloader(False, 128))

    def run(model=drawing, size=128):
        return trainer.validate(model, data.to_dataloader(False, size), verbose=False)

    return Case(
        run,
        {
            "pictures": lambda: run(plain),
            "small-batches": lambda: run(size=1280),
            "starved": lambda: trainer.validate(drawing, DataLoader(stored, None), verbose=False),
        },
        {"data": FETCH, "predict": [(drawing, "forward")]},
        {"pictures": "log_interval", "small-batches": "batch_size"},
    )


def stanza_parsing():
    from stanza.models import parser
    from stanza.models.depparse.data import DataLoader as Batches
    from stanza.models.depparse.trainer import GraphTrainer
    from stanza.utils.conll import CoNLL

    def word(n):
        form, tag = f"w{random.randrange(500)}", random.choice(["NOUN", "VERB", "ADJ"])
        head = random.randrange(1, n) if n > 1 else 0
        relation = random.choice(["nsubj", "obj", "amod"]) if head else "root"
        return f"{n}\t{form}\t{form}\t{tag}\t{tag}\tNumber=Sing\t{head}\t{relation}\t_\t_\n"

    path = folder() / "dev.conllu"
    trees = ["".join(map(word, range(1, length(14) + 1))) + "\n" for _ in range(280)]
    path.write_text("".join(trees))
    flags = ["--eval_file", str(path), "--shorthand", "en_test", "--no_pretrain", "--cpu"]
    options = parser.parse_args(flags)
    gold = CoNLL.conll2doc(path)
    trainer = GraphTrainer(options, Batches(gold, 5000, options, None).vocab, device="cpu")
    for weights in trainer.model.parameters():  # The scorers start at zero, where all trees tie.
        if not weights.any():
            nn.init.normal_(weights, std=0.02)

    def run(**changes):
        return parser.evaluate_trainer(options | changes, trainer, None)

    def scored_in_memory():
        found, true = run(gold_labels=False).get(["head", "deprel"]), gold.get(["head", "deprel"])
        return np.mean([a == b for a, b in zip(found, true, strict=True)])

    # Sentences are sorted already, so smaller batches are also the way to less padding.
    smaller = functools.partial(run, batch_size=1000)
    return Case(
        run,
        {
            "large-batches": smaller,
            "padding": smaller,
            "slow-compute": scored_in_memory,
            "precision": in_bf16(run),
        },
        {"predict": [(trainer.model, "predict")]},
        {"large-batches": "batch_size", "padding": "batch_size"},
    )


def trl_preferences():
    import transformers as hf
    from datasets import Dataset, disable_progress_bars
    from trl import DPOConfig, DPOTrainer

    disable_progress_bars()
    pairs = [
        {"prompt": sentence(15), "chosen": f" {sentence(20)}", "rejected": f" {sentence(20)}"}
        for _ in range(24)
    ]
    by_length = sorted(
        pairs, key=lambda it: max(len(it["prompt"] + it[key]) for key in ("chosen", "rejected"))
    )
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer = tokenizer.train_new_from_iterator([it["prompt"] for it in pairs], 4000)
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=4000, n_embd=256, n_layer=4, n_head=4))

    def training(samples=pairs, **changes):
        """Three steps, with a validation after each."""
        options = DPOConfig(
            folder(),
            max_steps=3,
            per_device_train_batch_size=1,
            eval_strategy="steps",
            eval_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **changes,
        )
        return DPOTrainer(
            copy.deepcopy(model),
            copy.deepcopy(model),
            options,
            train_dataset=Dataset.from_list(pairs[:3]),
            eval_dataset=Dataset.from_list(samples),
            processing_class=tokenizer,
        ).train

    size = "per_device_eval_batch_size"
    return Case(
        training(),
        {
            "repeated-call": training(precompute_ref_log_probs=True),
            "padding": training(by_length),
            "large-batches": training(per_device_eval_batch_size=2),
            "small-batches": training(per_device_eval_batch_size=24),
        },
        {"data": FETCH},
        {"repeated-call": "precompute_ref_log_probs", "large-batches": size, "small-batches": size},
    )


def anomalib_inspection():
    from anomalib.data import Folder
    from anomalib.engine import Engine
    from anomalib.models import Padim
    from anomalib.models.image.padim.torch_model import PadimModel

    start_workers_as_usual()
    root = folder()
    (root / "masks").mkdir()
    for n in range(10):
        for kind in ("train", "good", "broken"):
            save_photo(root / kind / f"{n}.png", 900, 900)
        mask = Image.new("L", (900, 900))
        mask.paste(255, (20 * n, 300, 20 * n + 200, 500))
        mask.save(root / "masks" / f"{n}.png")

    def images(size=32, workers=8):
        return Folder(
            "parts",
            "train",
            root,
            "broken",
            "good",
            "masks",
            eval_batch_size=size,
            num_workers=workers,
            val_split_mode="same_as_test",
        )

    def engine():
        return Engine(
            default_root_dir=folder(), accelerator="cpu", logger=False, enable_progress_bar=False
        )

    def testing(data, last=False, **options):
        detector, runner = Padim(pre_trained=False, **options), engine()
        detector.load_state_dict(model.state_dict(), strict=False)
        if last:
            detector.model.feature_extractor.to(memory_format=torch.channels_last)
        return lambda: runner.test(detector, datamodule=data, verbose=False)

    model = Padim(pre_trained=False)
    engine().fit(model, datamodule=images(workers=0))
    run = testing(images())
    return Case(
        run,
        {
            "pictures": testing(images(), visualizer=False),
            "loader-startup": testing(images(workers=0)),
            "large-batches": testing(images(4)),
            "memory-format": testing(images(), last=True),
            "precision": in_bf16(run),
        },
        {"predict": [(PadimModel, "forward")]},
        {
            "pictures": "visualizer",
            "loader-startup": "num_workers",
            "large-batches": "eval_batch_size",
        },
    )
