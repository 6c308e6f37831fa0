"""Keeping a step's memory for the next step."""

import ctypes
import platform

# From glibc's malloc.h. The threshold is the largest that it accepts.
_SETTINGS = {"M_TRIM_THRESHOLD": (-1, 2**30), "M_TOP_PAD": (-2, 2**26), "M_MMAP_THRESHOLD": (-3, 2**25)}


def keep_freed_memory() -> None:
    """glibc hands each freed activation back to the kernel, and faulting it in again can outlast the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _SETTINGS.values():
            ctypes.CDLL(None).mallopt(option, value)
