"""ONNX Runtime, quiet and with its telemetry off."""

import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ptrt.runtime.core.errors import BackendUnavailable
from ptrt.runtime.core.files import temporary_files

CPUS = Path("/sys/devices/system/cpu")
# Up to release 1.24 the overrun may also go unnoticed until later.
TRIAL = """
import sys
sys.path[:] = sys.argv[1:]
import onnxruntime
onnxruntime.SessionOptions()
sys.exit(tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 25))
"""


def _refuse_if_it_would_abort() -> None:
    """On Arm it indexes its cores by their numbers, which overruns if some are offline (its issues 24221 and 28301)."""
    if platform.machine() != "aarch64" or not (CPUS / "present").exists():
        return
    if (CPUS / "online").read_text() == (CPUS / "present").read_text():
        return
    import subprocess

    if subprocess.run([sys.executable, "-I", "-c", TRIAL, *sys.path], capture_output=True, check=False).returncode:
        raise BackendUnavailable(
            "this ONNX Runtime aborts while some cores are offline; bring all online, "
            "on a Jetson by choosing a power mode that uses them all with `sudo nvpmodel -m`"
        )


@cache
def onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads
    _refuse_if_it_would_abort()
    import onnxruntime as library

    library.disable_telemetry_events()
    library.set_default_logger_severity(3)
    return library


def session_options(threads: int = 1) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads  # left unset, it pins threads, which fails under SLURM
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return options


@contextmanager
def loadable(model: bytes, tensors: Mapping[str, bytes] | None, options: Any) -> Iterator[bytes | str]:
    """What to open a session from, for a graph that refers to the files in `tensors`."""
    if not tensors:
        yield model
    elif hasattr(options, "add_external_initializers_from_files_in_memory"):
        contents = list(tensors.values())
        options.add_external_initializers_from_files_in_memory(list(tensors), contents, list(map(len, contents)))
        yield model
    else:  # release 1.23, the last for Python 3.10, reads them only from disk
        with temporary_files({"graph.onnx": model, **tensors}) as folder:
            yield str(folder / "graph.onnx")


def cpu_session(
    model: bytes, tensors: Mapping[str, bytes] | None = None, threads: int = 1, *, mixed_batches: bool = False
) -> Any:
    options = session_options(threads)
    options.enable_mem_reuse = not mixed_batches  # it would take all batches for equally long
    options.enable_mem_pattern = False  # planned per shape, and nearly every slice has its own
    with loadable(model, tensors, options) as source:
        return onnxruntime().InferenceSession(source, options, providers=["CPUExecutionProvider"])
