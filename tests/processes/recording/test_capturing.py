"""A model is captured, copied and saved under the profiler as it is without."""

import captures
from helpers import python


def test_what_a_profiled_script_saves_runs_without_evalkit(tmp_path):
    options = ["--trials", "--lines", "Net.forward", "--lines", "validate"]
    done = python("-m", "evalkit.profile", *options, captures.__file__, "save", tmp_path)
    assert done.returncode == 0 and "profiler failed" not in done.stderr, done.stderr
    assert len(list(tmp_path.iterdir())) == 15
    done = python(captures.__file__, "load", tmp_path)
    assert done.returncode == 0, done.stderr
