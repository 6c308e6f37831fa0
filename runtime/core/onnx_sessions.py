"""ONNX Runtime, quiet and with its telemetry off."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from ptrt.runtime.core.files import temporary_files


@cache
def onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads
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


def cpu_session(model: bytes, tensors: Mapping[str, bytes] | None = None, threads: int = 1) -> Any:
    options = session_options(threads)
    options.enable_mem_pattern = False  # planned per shape, and nearly every slice has its own
    with loadable(model, tensors, options) as source:
        return onnxruntime().InferenceSession(source, options, providers=["CPUExecutionProvider"])
