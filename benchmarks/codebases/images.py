"""Classification, detection and segmentation."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from codebases import FETCH, Case, in_bf16


@torch.no_grad()
def top_1(model, loader):
    from timm.utils import AverageMeter, accuracy

    meter = AverageMeter()
    for images, labels in loader:
        meter.update(accuracy(model(images), labels)[0].item(), len(labels))
    return meter.avg


def timm_resnet():
    import timm

    model = timm.create_model("resnet18").eval()
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    loader = DataLoader(TensorDataset(torch.rand(64, 3, 224, 224), torch.arange(64)), 8)
    return Case(
        lambda: top_1(model, loader),
        {
            "precision": in_bf16(lambda: top_1(model, loader)),
            "memory-format": lambda: top_1(last, loader),
        },
        {"data": FETCH, "predict": [(model, "forward")]},
    )


def timm_resnet_tuned():
    import timm

    model = timm.create_model("resnet18").eval().to(memory_format=torch.channels_last)
    loader = DataLoader(TensorDataset(torch.rand(128, 3, 224, 224), torch.arange(128)), 8)
    timers = {"data": FETCH, "predict": [(model, "forward")]}
    return Case(in_bf16(lambda: top_1(model, loader)), {}, timers)


def torchvision_detector():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large as ssdlite

    model = ssdlite(weights_backbone=None).eval()
    fewer = ssdlite(weights_backbone=None, topk_candidates=20).eval()
    loader = DataLoader(torch.rand(8, 3, 320, 320), 2, collate_fn=list)

    @torch.no_grad()
    def run(detector=model):
        return [detector(images) for images in loader]

    return Case(
        run,
        {"slow-layer": lambda: run(fewer), "precision": in_bf16(run)},
        {"data": FETCH, "predict": [(model, "forward")]},
    )


def monai_sliding_window():
    from monai.engines import SupervisedEvaluator
    from monai.handlers import MeanDice, from_engine
    from monai.inferers import SlidingWindowInferer
    from monai.networks.nets import UNet
    from monai.transforms import AsDiscreted

    model = UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2)
    shape = (1, 64, 64, 64)
    cases = [{"image": torch.rand(shape), "label": torch.randint(2, shape)} for _ in range(6)]

    def evaluator(overlap):
        return SupervisedEvaluator(
            torch.device("cpu"),
            DataLoader(cases),
            model,
            inferer=SlidingWindowInferer(32, 4, overlap),
            postprocessing=AsDiscreted(["pred", "label"], argmax=(True, False), to_onehot=2),
            key_val_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        )

    run = evaluator(0.5).run
    return Case(
        run,
        {"slow-layer": evaluator(0).run, "precision": in_bf16(run)},
        {"data": FETCH, "predict": [(model, "forward")]},
    )


def ignite_slow_transform():
    from ignite.engine import create_supervised_evaluator
    from ignite.metrics import Accuracy
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.Resize(64), transforms.ToTensor()])
    data = datasets.FakeData(160, (3, 400, 400), transform=steps)
    model = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.Flatten(), nn.Linear(1800, 10))
    evaluator, stored = create_supervised_evaluator(model, {"accuracy": Accuracy()}), list(data)
    return Case(
        lambda: evaluator.run(DataLoader(data, 8)),
        {"starved": lambda: evaluator.run(DataLoader(stored, 8))},
        {"data": FETCH, "predict": [(model, "forward")]},
    )


def torchmetrics_mean_ap():
    from torchmetrics.detection import MeanAveragePrecision
    from torchvision.ops import box_convert

    def boxes(numbers):
        corners = box_convert(10 + 99 * numbers[:, :4].abs(), "xywh", "xyxy")
        return {
            "boxes": corners,
            "scores": numbers[:, 4],
            "labels": torch.arange(len(numbers)) % 20,
        }

    model, loader = nn.Linear(5, 5), DataLoader(torch.rand(96, 40, 5), 8)

    @torch.no_grad()
    def run(backend="pycocotools"):
        metric = MeanAveragePrecision(backend=backend)
        for batch in loader:
            metric.update([*map(boxes, model(batch))], [*map(boxes, batch[:, :20])])
        return metric.compute()

    return Case(
        run,
        {"faster-library": lambda: run("faster_coco_eval")},
        {"predict": [(model, "forward")], "compute": [(MeanAveragePrecision, "compute")]},
    )


def lightning_classifier():
    import lightning
    from torchmetrics.classification import MulticlassAUROC

    class Classifier(lightning.LightningModule):
        def __init__(self, call):
            super().__init__()
            self.net, self.auroc, self.call = nn.Linear(256, 100), MulticlassAUROC(100), call

        def validation_step(self, batch):
            getattr(self.auroc, self.call)(self.net(batch[0]), batch[1])
            self.log("auroc", self.auroc)

    loader = DataLoader(TensorDataset(torch.rand(6400, 256), torch.arange(6400) % 100), 128)
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
    calling, updating = Classifier("__call__"), Classifier("update")
    return Case(
        lambda: trainer.validate(calling, loader, verbose=False),
        {"metric-forward": lambda: trainer.validate(updating, loader, verbose=False)},
        {
            "data": FETCH,
            "predict": [(calling.net, "forward")],
            "accumulate": [(calling.auroc, "forward"), (calling, "log")],
        },
    )
