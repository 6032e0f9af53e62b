"""Five more fields, kept aside to test advice that was designed without them."""

import copy
import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from codebases import FETCH, Case, in_bf16
from codebases.fields import folder, save_photo, sentence, start_workers_as_usual


def channels_last(model):
    return copy.deepcopy(model).to(memory_format=torch.channels_last)


def torchgeo_land_cover():
    import lightning
    import rasterio
    from lightning.pytorch.loggers import TensorBoardLogger
    from torchgeo.datamodules import EuroSATDataModule
    from torchgeo.datasets import EuroSAT
    from torchgeo.trainers import ClassificationTask

    root, names = folder(), [f"Class{n % 10}_{n}" for n in range(640)]
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine.scale(10, -10)}
    for name in names:
        path = root / EuroSAT.base_dir / name.split("_")[0] / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        with rasterio.open(path, "w", "GTiff", 64, 64, 13, dtype="uint16", **place) as file:
            file.write(torch.randint(3000, (13, 64, 64)).numpy())
    (root / "eurosat-val.txt").write_text("\n".join(f"{it}.jpg" for it in names))

    class Stored(EuroSATDataModule):
        def val_dataloader(self):
            return DataLoader(stored, self.batch_size)

    task = ClassificationTask("resnet18", in_channels=13, num_classes=10)
    last, stored = channels_last(task), list(EuroSAT(root, "val"))

    def validation(model=task, kind=EuroSATDataModule, size=64, drawn=True, **options):
        logger = drawn and TensorBoardLogger(root)
        trainer = lightning.Trainer(
            accelerator="cpu", logger=logger, enable_progress_bar=False, **options
        )
        data = kind(size, root=root)
        return lambda: trainer.validate(model, datamodule=data, verbose=False)

    return Case(
        validation(),
        {
            "pictures": validation(drawn=False),
            "starved": validation(kind=Stored),
            "small-batches": validation(size=256),
            "precision": validation(precision="bf16-mixed"),
            "memory-format": validation(last),
        },
        {"data": FETCH, "predict": [(task, "forward")]},
        {"pictures": "logger", "small-batches": "batch_size", "precision": "precision"},
    )


def mteb_classification():
    os.environ["MTEB_CACHE"] = str(folder())
    import mteb
    from datasets import Dataset, DatasetDict
    from sentence_transformers import SentenceTransformer
    from threadpoolctl import threadpool_limits

    def split(size):
        texts = [sentence(9) for _ in range(size)]
        return Dataset.from_dict({"text": texts, "label": [n % 20 for n in range(size)]})

    splits = DatasetDict(train=split(400), test=split(400))
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    def run(size=32):
        task = mteb.get_task("Banking77Classification")
        task.dataset, task.data_loaded = splits, True
        return mteb.evaluate(
            model,
            task,
            cache=None,
            co2_tracker=False,
            show_progress_bar=False,
            encode_kwargs={"batch_size": size},
        )

    return Case(
        run,
        {
            "precision": in_bf16(run),
            "small-batches": lambda: run(128),
            "large-batches": lambda: run(8),
            "slow-compute": threadpool_limits.wrap(1, "blas")(run),
        },
        {"predict": [(model, "encode")]},
        {"small-batches": "batch_size", "large-batches": "batch_size"},
    )


def lm_eval_multiple_choice():
    import lm_eval
    from datasets import Dataset, DatasetDict
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    questions = [
        {"question": sentence(14), "choices": [sentence(1) for _ in range(4)], "answer": n % 4}
        for n in range(12)
    ]
    task = {
        "task": "made_up",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(questions)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    single = HFLM("distilbert/distilgpt2", device="cpu")
    batched = HFLM(single.model, tokenizer=single.tokenizer, batch_size=16)
    mixed = HFLM(single.model, tokenizer=single.tokenizer, mixed_precision_dtype="bfloat16")
    last = HFLM(copy.deepcopy(single.model), tokenizer=single.tokenizer)
    last.model.forward = functools.partial(last.model.forward, logits_to_keep=6)  # Any answer fits.
    manager = TaskManager(include_defaults=False)

    def run(model=single, **options):
        return lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager, **options)

    return Case(
        run,
        {
            "small-batches": lambda: run(batched),
            "precision": lambda: run(mixed),
            "generation": lambda: run(last),
            "slow-compute": mock.patch("lm_eval.evaluator.add_env_info", lambda _: None)(run),
        },
        {"predict": [(single.model, "forward")]},
        {"small-batches": "batch_size", "precision": "mixed_precision_dtype"},
    )


def ultralytics_detection():
    import matplotlib

    root = folder()
    os.environ.update(
        YOLO_CONFIG_DIR=str(root), YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0"
    )
    from ultralytics import YOLO, settings
    from ultralytics.nn.autobackend import AutoBackend
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import USER_CONFIG_DIR

    settings.update(sync=False)
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, USER_CONFIG_DIR / "Arial.ttf")  # It would download one.
    (root / "labels").mkdir()
    for n in range(32):
        save_photo(root / "images" / f"{n}.jpg", 640, 480)
        boxes = [(it % 5, *(0.1 + 0.5 * torch.rand(4)).tolist()) for it in range(7)]
        np.savetxt(root / "labels" / f"{n}.txt", boxes, "%g")
    data = root / "data.yaml"
    data.write_text(f"path: {root}\ntrain: images\nval: images\nnames: [a, b, c, d, e]")
    model = YOLO("yolo11n.yaml")
    model.model = DetectionModel("yolo11n.yaml", nc=5, verbose=False)

    def run(**options):
        return model.val(data=data, device="cpu", project=root, exist_ok=True, **options)

    return Case(
        run,
        {
            "pictures": lambda: run(plots=False),
            "large-batches": lambda: run(batch=4),
            "small-batches": lambda: run(batch=32),
            "slow-metric": lambda: run(conf=0.25),
            "starved": lambda: run(cache="ram"),
            "precision": in_bf16(run),
        },
        {"data": FETCH, "predict": [(AutoBackend, "forward")]},
        {
            "pictures": "plots",
            "large-batches": "batch",
            "small-batches": "batch",
            "slow-metric": "conf",
            "starved": "cache",
        },
    )


def metric_learning_retrieval():
    from pytorch_metric_learning.testers import GlobalEmbeddingSpaceTester as Tester
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

    start_workers_as_usual()
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(9216, 128))
    last, labels = channels_last(model), torch.arange(4000) % 50
    images = torch.rand(50, 1, 28, 28)[labels] + torch.rand(4000, 1, 28, 28)
    data = {"val": TensorDataset(images, labels)}

    def run(trunk=model, **options):
        return Tester(data_device=torch.device("cpu"), **options).test(data, 0, trunk)

    return Case(
        run,
        {
            "slow-compute": lambda: run(accuracy_calculator=AccuracyCalculator(k="max_bin_count")),
            "loader-startup": lambda: run(dataloader_num_workers=0),
            "small-batches": lambda: run(batch_size=256),
            "memory-format": lambda: run(last),
            "precision": in_bf16(run),
        },
        {"predict": [(model, "forward")], "compute": [(AccuracyCalculator, "get_accuracy")]},
        {
            "slow-compute": "k",
            "loader-startup": "dataloader_num_workers",
            "small-batches": "batch_size",
        },
    )
