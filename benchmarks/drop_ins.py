"""Whether the libraries that `faster-library` recommends give the same scores, and how fast.

It needs the `corpus` extra. Give it a COCO annotation file and a result file to use real boxes.
"""

import contextlib
import copy
import io
import json
import sys
from pathlib import Path

import faster_coco_eval
import numpy as np
from common import listed, race, report
from pycocotools import coco, cocoeval


def made_up():
    random = np.random.default_rng(0)
    boxes = [
        {"id": n + 1, "image_id": n % 200, "category_id": int(random.integers(20)), "iscrowd": 0}
        | {"bbox": box.tolist(), "area": box[2] * box[3]}
        for n, box in enumerate(random.uniform(5, 200, (2000, 4)))
    ]
    found = [
        it
        | {"bbox": (it["bbox"] + random.normal(0, 4, 4)).clip(1).tolist(), "score": random.random()}
        for it in boxes * 3
    ]
    images, categories = ([{"id": n} for n in range(count)] for count in (200, 20))
    return {"images": images, "categories": categories, "annotations": boxes, "info": {}}, found


def scores(dataset_class, evaluator_class):
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = dataset_class()
        dataset.dataset = {**truth, "annotations": [*map(copy.copy, truth["annotations"])]}
        dataset.createIndex()
        evaluator = evaluator_class(dataset, dataset.loadRes([*map(copy.copy, found)]), "bbox")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return np.array(evaluator.stats[:12])


if __name__ == "__main__":
    truth, found = [json.loads(Path(it).read_bytes()) for it in sys.argv[1:]] or made_up()
    variants = {
        "pycocotools": lambda: scores(coco.COCO, cocoeval.COCOeval),
        "faster-coco-eval": lambda: scores(faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    }
    theirs, twin = (run() for run in variants.values())
    report("faster-coco-eval: largest gap in 12 scores", np.abs(theirs - twin).max(), "", most=1e-9)
    times = race(variants, repeats=3)
    speed_up = times["pycocotools"] / times["faster-coco-eval"]
    report("faster-coco-eval to pycocotools", speed_up, least=2, detail=listed(times))
