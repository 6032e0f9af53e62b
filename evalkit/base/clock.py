"""The clock that races and budgets read. Tests replace `now`, so call it as `clock.now()`."""

import time

now = time.perf_counter
