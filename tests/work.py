"""Slow code for the profiler to find. Call it as `work.takes(seconds)`.

It sleeps, unless the `sampled_clock` fixture has replaced it. Then it moves the fake clock on.
"""

import time

takes = time.sleep
