"""How many samples the trials get, and the baseline's first runs on them."""

from evalkit.trials.tuning.trials import Runner, Trial


def measure_baseline(runner: Runner, baseline: Trial, budget: float, can_split: bool) -> None:
    """`can_split` says that the search will try smaller batches."""
    _draw_enough(runner, budget, can_split)
    runner.score(baseline)
    baseline.score_change = 0.0
    if baseline.warm_up and baseline.wall > budget / 30:  # it is warm by now
        baseline.runs.append(baseline.warm_up)
    else:
        runner.time(baseline)


def _draw_enough(runner: Runner, budget: float, can_split: bool) -> None:
    """For a run to take a fortieth of the time."""
    samples, count, cold = runner.samples, 1, True
    while True:
        result, run = runner.run({}, samples.batches)
        each = run.growing / result.batches
        # Sorting and overlap only show with several batches.
        several = 4 if each < budget / 80 else 2 if each < budget / 20 else 1
        if can_split and samples.batch_size >= 16 and run.model > 0.85 * run.growing:
            several = 1
        wanted = min(max(int(budget / 40 / each), several), 30 * count)
        done = samples.is_all or result.batches < count or (wanted < 1.5 * count and not cold)
        if done or (cold and each > budget / 80):
            break
        samples.draw(count := max(wanted // (1 + cold), 1))
        cold = False
    samples.draw(max(result.batches, several))
