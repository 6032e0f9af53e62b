"""The example for accelerate, under torchrun, against `gather_for_metrics`."""

from helpers import ROOT, script, torchrun

CHECK = """
import helpers, torch
prepared = validate(job := digits.load())
accelerator = Accelerator(cpu=True)
model, loader = accelerator.prepare(job.model, job.batches)
with torch.no_grad():
    model.eval()
    right = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in loader]
right = torch.cat(right).double()
assert accelerator.num_processes == 3 and len(right) == len(job.batches.dataset)
assert len(job.batches) % 3 and abs(prepared["accuracy"] - right.mean()) < 1e-12
accelerator.wait_for_everyone()
helpers.end_rank()
"""


def test_the_recipe_equals_gather_for_metrics(tmp_path):
    from evalkit.workloads import digits

    digits.load()  # so that the ranks do not each fit it
    example = (ROOT / "examples" / "accelerated.py").read_text()
    job = script(tmp_path, example + CHECK)
    ran = torchrun(job, ranks=3)
    assert ran.returncode == 0, ran.stderr
