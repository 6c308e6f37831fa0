"""Asking the NVIDIA driver for a GPU before loading any library that would crash without one."""

import ctypes
import sys


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def gpu_problem() -> str | None:
    """Why there is no GPU to use, or None if there is one."""
    driver, count = load_driver(), ctypes.c_int()
    if driver is None:
        return "the NVIDIA driver is not installed"
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"the NVIDIA driver finds no device (CUDA error {status})"
    return None if count.value else "the NVIDIA driver finds no device"
