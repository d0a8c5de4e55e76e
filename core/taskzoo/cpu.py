"""How many cores this process may really use."""

import math
import os
from pathlib import Path

from taskzoo.errors import InputError

MAX_THREADS = 1024


def thread_count(requested: int | None = None) -> int:
    """`requested`, or else the smaller of the affinity mask and the container's CPU quota."""
    if requested is not None:
        if not isinstance(requested, int) or not 1 <= requested <= MAX_THREADS:
            raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {requested!r}.")
        return requested
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: a thread beyond the quota gets the whole group throttled.
    return max(1, int(min(cores, cpu_quota())))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest quota, in cores, of this process's cgroups (version 1 or 2) and their parents."""
    quota = math.inf
    for line in _words(membership):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / controllers / each for each in (own, *own.parents)):
            limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            if limit and limit[0].isdigit():
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _words(*paths: Path) -> list[str]:
    try:
        return [word for path in paths for word in path.read_text().split()]
    except OSError:
        return []
