"""ONNX Runtime, quiet and with its telemetry off."""

import os
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any


@cache
def onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads
    import onnxruntime as library

    library.disable_telemetry_events()
    library.set_default_logger_severity(3)
    return library


def session_options(threads: int = 1, tensors: Mapping[str, bytes] | None = None) -> Any:
    """`tensors` holds the files that the graph refers to. They must outlive the making of the session."""
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads  # left unset, it pins threads, which fails under SLURM
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if tensors:
        contents = list(tensors.values())
        options.add_external_initializers_from_files_in_memory(list(tensors), contents, list(map(len, contents)))
    return options


def cpu_session(model: bytes, tensors: Mapping[str, bytes] | None = None, threads: int = 1) -> Any:
    options = session_options(threads, tensors)
    options.enable_mem_pattern = False  # planned per shape, and nearly every slice has its own
    return onnxruntime().InferenceSession(model, options, providers=["CPUExecutionProvider"])
