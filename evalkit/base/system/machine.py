"""Facts about the machine that this process may use."""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that affinity and CPU quotas leave us, which `os.cpu_count` may far exceed."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([visible or 1, *map(math.ceil, _quotas())]))


def local_ranks() -> int:
    """How many ranks share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _groups(controller: str) -> set[Path]:
    """The folders of our cgroups, and of those above them."""
    folders = {CGROUP_ROOT, CGROUP_ROOT / controller}
    with contextlib.suppress(OSError):
        for entry in OWN_CGROUPS.read_text().splitlines():
            own = Path(entry.split(":", 2)[-1].lstrip("/"))
            for group in (own, *own.parents):
                folders |= {CGROUP_ROOT / group, CGROUP_ROOT / controller / group}
    return folders


def free_memory() -> int:
    """The bytes that this rank may still take, within its container's limit."""
    import psutil

    free = psutil.virtual_memory().available
    for folder in _groups("memory"):
        for limit, used in (("max", "anon"), ("limit_in_bytes", "total_rss")):  # v2, v1
            with contextlib.suppress(OSError, ValueError, KeyError):  # there is no limit
                most = int((folder / f"memory.{limit}").read_text())
                facts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, most - int(facts[used]) - int(facts.get("shmem", 0)))
    return max(free, 0) // local_ranks()


def _quotas() -> Iterator[float]:
    for folder in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def queued_seconds() -> dict[str, float]:
    """How long each of our threads has been ready to run, without a core. Only Linux tells."""
    waits = {}
    for thread in Path("/proc/self/task").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it has ended, or the kernel does not count
            waits[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        for line in info:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


@functools.cache
def cpu_features() -> tuple[str, ...]:
    """What this CPU has instructions for. Only Linux tells."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        flags = next((line.split() for line in info if line.startswith(("flags", "Features"))), [])
        needs = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "channels_last": ("avx512f",)}
        return tuple(name for name, any_of in needs.items() if set(any_of) & set(flags))
    return ()


def default_workers(cores: int) -> int:
    """A worker for each core, up to the point where one caller can no longer feed them."""
    return min(cores, 8)
