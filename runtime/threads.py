"""How many processor threads this job may use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def granted_threads() -> int:
    """The smallest of the affinity mask, SLURM's grant and the container's CPU quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):  # the quota reads "max" when there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))
