"""An ordinary validation script, with nothing of evalkit's in its loop. Try the commands on it."""

import torch

from evalkit.workloads import digits

job = digits.load(batch_size=2)


@torch.no_grad()
def validate():
    right = 0
    for images, labels in job.batches:
        right += int((job.model(images).argmax(1) == labels).sum())
    return {"accuracy": right / len(job.batches.dataset)}


if __name__ == "__main__":
    print(validate())
