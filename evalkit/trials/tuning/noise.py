"""Whether one variant is faster than another, from runs in turns."""

import math
import statistics
from collections.abc import Sequence

LEAST_GAIN = 1.05  # a smaller one is not worth a change
_LEAST_SPREAD = 0.02  # two runs may agree by chance
_IN_EVERY_PAIR = {1: 1.4, 2: 1.2, 3: 1.1}  # gains that need no test, by the number of pairs
# Student's t for 95% on one side, by the number of pairs.
_T = {2: 6.31, 3: 2.92, 4: 2.35, 5: 2.13, 6: 2.02, 7: 1.94, 8: 1.89}
MOST_PAIRS = max(_T)


def is_faster(gains: Sequence[float], last: bool) -> bool | None:
    """From each pair's ratio of times. None asks for another pair, unless this was the `last`."""
    logs = [math.log(gain) for gain in gains]
    mean = statistics.mean(logs)
    spread = max(statistics.stdev(logs), _LEAST_SPREAD) if len(logs) > 1 else math.inf
    margin = _T.get(len(logs), 1.0) * spread / math.sqrt(len(logs))
    if mean >= math.log(LEAST_GAIN) and mean - margin > math.log(1.02):
        return True
    if min(gains) >= (_IN_EVERY_PAIR.get(len(gains), 1.08) if last or len(gains) > 1 else math.inf):
        return True
    hopeless = mean < (math.log(0.85) if len(logs) == 1 else 0.0)
    return False if last or hopeless or mean + margin < math.log(LEAST_GAIN) else None
