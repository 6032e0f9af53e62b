"""MONAI's metrics, with their post-processing in the worker."""

from monai.data import DataLoader, MetaTensor, decollate_batch
from monai.metrics import DiceMetric, HausdorffDistanceMetric
from monai.transforms import AsDiscrete

import evalkit
from evalkit.metrics import Apply
from evalkit.workloads import mri

job = mri.load(4)
cases = [{"image": MetaTensor(x), "label": MetaTensor(y[None])} for x, y in job.batches.dataset]
to_prediction, to_truth = AsDiscrete(argmax=True, to_onehot=3), AsDiscrete(to_onehot=3)


def post_process(output, label):
    predictions = [to_prediction(case) for case in decollate_batch(output)]
    return predictions, [to_truth(case) for case in decollate_batch(label)]


theirs = {"dice": DiceMetric(include_background=False), "hausdorff": HausdorffDistanceMetric()}
brain = evalkit.evaluate(
    job.model,
    DataLoader(cases, batch_size=2),
    {"monai": Apply(post_process, theirs)},
    predict=lambda model, batch: model(batch["image"]),  # or sliding_window_inference
    truth=lambda batch: batch["label"],
    strategy="process",
)
print(brain.scores)
