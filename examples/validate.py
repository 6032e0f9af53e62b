"""An ordinary validation script, which only takes its model and data from evalkit.

It segments a brain MRI, and averages each prediction over four mirror images.
"""

import torch

from evalkit.workloads import mri

job = mri.load(48, batch_size=12)
MIRRORS = [(), (2,), (3,), (4,)]


@torch.no_grad()
def validate():
    right = total = 0
    for images, labels in job.batches:
        scores = sum(job.model(images.flip(axes)).flip(axes) for axes in MIRRORS)
        right += int((scores.max(1).indices == labels).sum())
        total += labels.numel()
    return {"accuracy": right / total}


if __name__ == "__main__":
    print(validate())
