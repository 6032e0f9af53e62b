"""COCO mAP. Workers turn each batch into records, and pycocotools scores them all at the end.

It reads instances.json. The saved detections in detections.json stand in for a detector.
"""

import json
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import evalkit
from evalkit.metrics import PerBatch

annotations = COCO("instances.json")
saved = json.loads(Path("detections.json").read_text())


def detector(image_ids):
    return [[found for found in saved if found["image_id"] == i] for i in image_ids.tolist()]


def records(detections, image_ids):
    return [found for image in detections for found in image]


def box_ap(batches):
    detections = annotations.loadRes([found for batch in batches for found in batch])
    scorer = COCOeval(annotations, detections, "bbox")
    for step in (scorer.evaluate, scorer.accumulate, scorer.summarize):
        step()
    return scorer.stats[0]


images = [(ids, ids) for ids in torch.tensor(annotations.getImgIds()).split(8)]
coco = evalkit.evaluate(detector, images, {"ap": PerBatch(records, box_ap)}, strategy="thread")
print(coco.scores)
