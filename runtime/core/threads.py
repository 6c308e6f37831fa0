"""How many processor threads this job may use, and spreading a volume over them."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

BLOCK_SLICES = 8
MOST_BLOCK_THREADS = 8  # more would only wait for memory

Result = TypeVar("Result")


def granted_threads() -> int:
    """The smallest of the affinity mask, SLURM's grant and the container's CPU quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):  # the quota reads "max" when there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def alongside(work: Callable[[], Result], threads: int) -> Callable[[], Result]:
    """Start `work` on a spare thread, if there is one. Calling what this returns gives its result."""
    if threads == 1:
        return work
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.result


def in_blocks(work: Callable[[slice], None], count: int, threads: int) -> None:
    """Give `work` a few of `count` slices at a time, which stay in the cache from one pass to the next."""
    blocks = [slice(start, min(start + BLOCK_SLICES, count)) for start in range(0, count, BLOCK_SLICES)]
    threads = min(threads, MOST_BLOCK_THREADS)

    def take_share(share: int) -> None:
        for block in blocks[share * len(blocks) // threads : (share + 1) * len(blocks) // threads]:
            work(block)

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(take_share, range(1, threads))
        take_share(0)
        list(others)
