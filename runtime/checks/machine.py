"""What this machine has: processor, NVIDIA driver, GPUs and libraries. Nothing here imports those libraries."""

import ctypes
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends.cuda.driver import gpu_problem, load_driver, served_cuda

CPUINFO = Path("/proc/cpuinfo")
DRIVER_RELEASE = Path("/proc/driver/nvidia/version")
# Those that decide how fast, and on x86 how exact, the CPU back end is. The last four are Arm's.
CPU_FEATURES = ("avx2", "fma", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimd", "asimddp", "i8mm", "sve")
LIBRARIES = re.compile(
    r"ptrt|numpy|nibabel|llvmlite|onnx|onnxruntime(-\w+)?|torch|triton|cuda-bindings|tensorrt(-rtx)?(-cu\d+)?|pydicom|simpleitk"
)
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Processor(NamedTuple):
    name: str
    features: tuple[str, ...] | None
    """None where the system does not list them."""


class Driver(NamedTuple):
    release: str | None
    cuda: tuple[int, int]
    """The newest CUDA that it serves."""
    gpus: tuple[str, ...]


def find_processor() -> Processor:
    fields: dict[str, str] = {}
    with suppress(OSError):
        for line in CPUINFO.read_text().splitlines():
            key, _, value = line.partition(":")
            fields.setdefault(key.strip(), value.strip())
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    features = tuple(feature for feature in CPU_FEATURES if feature in flags) if flags else None
    return Processor(fields.get("model name") or platform.processor() or platform.machine(), features)


def find_driver() -> Driver | None:
    if (driver := load_driver()) is None:
        return None
    count, release = ctypes.c_int(), None
    with suppress(OSError):
        release = re.search(r"\s(\d+\.[\d.]+)\s", DRIVER_RELEASE.read_text())
    if not gpu_problem():
        driver.cuDeviceGetCount(ctypes.byref(count))
    gpus = tuple(_describe_gpu(driver, index) for index in range(count.value))
    return Driver(release[1] if release else None, served_cuda() or (0, 0), gpus)


def _describe_gpu(driver: ctypes.CDLL, index: int) -> str:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(128), ctypes.c_size_t()
    status = (
        driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    )
    if status:
        return f"device {index} does not answer (CUDA error {status})"
    return f"{name.value.decode()}, sm_{major.value}{minor.value}, {memory.value / 2**30:.1f} GiB"


def find_libraries() -> dict[str, str]:
    """The version of each installed distribution that ptrt uses."""
    found: dict[str, str] = {}
    for distribution in metadata.distributions():  # in import order, so the first of a name is the one in use
        try:
            fields = distribution.metadata
        except FileNotFoundError:  # a folder that an uninstall left hollow
            continue
        name = re.sub(r"[_.]", "-", fields["Name"]).lower() if fields and "Name" in fields else ""
        if LIBRARIES.fullmatch(name):
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))
