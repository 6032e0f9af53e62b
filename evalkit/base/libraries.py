"""Recognises libraries by their modules' names, without importing them."""

import functools

METRIC_LIBRARIES = (
    *("torchmetrics", "torcheval", "ignite.metrics", "monai.metrics", "sklearn.metrics"),
    *("seqeval", "pycocotools", "faster_coco_eval", "jiwer", "sacrebleu", "rouge_score"),
    "evalkit.metrics",
)


@functools.lru_cache(maxsize=8192)
def within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == name or module.startswith(name + ".") for name in packages)
