"""Every GPU check, benchmark and demo, in this environment, without a network or any extra.

    python benchmarks/gpu [--device cpu] [--out FOLDER] [NAME ...]

Each runs in a process of its own, so that one failure does not stop the rest. The report and the
profiles go to a folder with the card's name. On the CPU, what needs CUDA is skipped.

It ends within 9 minutes, and a missing peer or extra skips its own row. The metrics' targets are to
be ahead of torchmetrics on the same card, and for hd95, 20 times as fast as MONAI on the CPU.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent), str(HERE.parents[1])]
os.environ["HF_HUB_OFFLINE"] = "1"

import checks  # noqa: E402
import figures  # noqa: E402
import loops  # noqa: E402
import torch  # noqa: E402
import unedited  # noqa: E402
from running import SKIPPED, attempt  # noqa: E402

IN_ALL, FOR_EACH = 520, 90  # seconds


def outcome(context, name, job, device, folder, seconds):
    """Whether it passed, was skipped or failed, and what it printed."""
    if seconds < 1:
        return "failed", "There was no time left for it."
    log = folder / "logs" / (re.sub(r"\W+", "-", name) + ".txt")
    process = context.Process(target=attempt, args=(job, device, folder, log))
    process.start()
    process.join(seconds)
    late = f"\nIt was ended after {seconds:.0f} s." * process.is_alive()
    process.kill()
    process.join()
    printed = log.read_text(errors="replace") if log.exists() else ""
    return {0: "passed", SKIPPED: "skipped"}.get(process.exitcode, "failed"), printed + late


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--out", type=Path, default=HERE.parents[1] / "notebooks" / "measured")
    parser.add_argument("names", nargs="*", help="run only those whose names hold one of these")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the rest, pass --device cpu.")
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    folder = options.out / re.sub(r"\W+", "-", card)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch", "evalkit.evaluation.evaluate", "torchmetrics"])
    end, rows, measured = time.monotonic() + IN_ALL, [], []
    for name, job in (checks.ALL | loops.ALL | unedited.ALL | figures.ALL).items():
        if options.names and not any(it in name for it in options.names):
            continue
        began = time.monotonic()
        how, printed = outcome(
            context, name, job, options.device, folder, min(FOR_EACH, end - began)
        )
        why = printed.strip().splitlines()[-1:] * (how != "passed")
        rows.append((name, how, f"{time.monotonic() - began:.1f} s", "".join(why)))
        measured += [json.loads(it[6:]) for it in printed.splitlines() if it.startswith("FIGURE")]
        print(*rows[-1], sep="  ", flush=True)
        (folder / "README.md").write_text(page(card, measured, rows), encoding="utf-8")
    print(f"The report is in {folder}.")
    return any(how == "failed" for _, how, *_ in rows)


def page(card, measured, rows):
    def table(columns, rows):
        lines = (columns, ["---"] * len(columns), *rows)
        return "\n".join(f"| {' | '.join(it)} |" for it in lines)

    parts = [
        f"# {card}, with torch {torch.__version__}",
        table(["Figure", "Measured", "Target", "Met", "Beside"], measured),
        table(["Run", "Outcome", "Time", "Why"], rows),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    sys.exit(main())
