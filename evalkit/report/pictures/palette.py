"""One colour for each phase, everywhere. The strong ones are Okabe and Ito's. Waiting is pale."""

import zlib

_PHASES = {
    "scorer-init": "#CC79A7",
    "data": "#E69F00",
    "predict": "#0072B2",
    "truth": "#56B4E9",
    "accumulate": "#009E73",
    "compute": "#D55E00",
    "wait": "#D4D4D4",
    "unaccounted": "#8C8C8C",
    "imports": "#8C6D31",
    "start-up": "#BD9E39",
    "profiler": "#B0B0B0",
    "training": "#7A6FBE",
}
# A wait is a pale shade of what it waits for.
_WAITS = {
    "queue empty": "#F6DFAE",
    "backlog full": "#B5E2D4",
    "queue full": "#BBD7EA",
    "device": "#BBD7EA",
}
_OTHERS = ("#999933", "#AA4499", "#44AA99", "#DDCC77", "#882255", "#6699CC")


def colour(phase: str, name: str = "") -> str:
    if phase == "wait" and name in _WAITS:
        return _WAITS[name]
    return _PHASES.get(phase) or _OTHERS[zlib.crc32(phase.encode(errors="replace")) % len(_OTHERS)]


def legend_entry(phase: str, name: str = "") -> str:
    if phase == "unaccounted":
        return "unaccounted: untimed code"
    return f"wait: {name}" if phase == "wait" and name in _WAITS else phase
