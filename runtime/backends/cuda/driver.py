"""Asking the NVIDIA driver for a GPU before loading any library that would crash without one."""

import ctypes
import sys
from pathlib import Path

NEWEST_CUDA = 13
JETSON_RELEASE = Path("/etc/nv_tegra_release")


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


def served_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver serves."""
    if (driver := load_driver()) is None:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


def install_for_driver(library: str | None = None) -> str:
    """How to get the CUDA bindings and `tensorrt` or `tensorrt-rtx`, in the builds that this machine can run."""
    major = min((served_cuda() or (NEWEST_CUDA,))[0], NEWEST_CUDA)
    bindings = f"'cuda-bindings<{major + 1}'"
    if library and JETSON_RELEASE.exists():
        return (
            f"run `sudo apt install nvidia-jetpack`, and `pip install {bindings}` in a venv with --system-site-packages"
        )
    return f"run `pip install {f'{library}-cu{major} ' if library else ''}{bindings}`"
