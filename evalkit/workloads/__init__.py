"""Small real jobs for the demos, the lessons and the benchmarks. None needs a download."""
