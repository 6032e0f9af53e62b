from helpers import numbered

import evalkit


def test_lines_of_a_library_that_workers_start_with_are_timed():
    from torchmetrics import MeanSquaredError

    with evalkit.profiling(lines=[MeanSquaredError.update]) as profile:
        evalkit.evaluate(abs, numbered(7), {"m": MeanSquaredError()}, strategy="process")
    assert set(profile.lines().hits) == {7}
