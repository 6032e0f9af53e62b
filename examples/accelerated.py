"""accelerate's prepared model and loader, as they are.

The scores equal those from `gather_for_metrics`, and nothing is gathered.
"""

from accelerate import Accelerator

import evalkit
from evalkit.metrics import Mean
from evalkit.workloads import digits


def validate(job):
    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(job.model, job.batches)
    several = accelerator.num_processes > 1
    metrics = {"accuracy": Mean(lambda logits, labels: (logits.argmax(1) == labels).double())}
    return evalkit.evaluate(model, loader, metrics, distributed=several).metrics


if __name__ == "__main__":
    print(validate(digits.load()))
