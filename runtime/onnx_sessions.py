"""ONNX Runtime, quiet and with its telemetry off."""

import os
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any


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


def cpu_session(model: Path | bytes, threads: int = 1) -> Any:
    options = session_options(threads)
    options.enable_mem_pattern = False  # planned per shape, and nearly every slice has its own
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime().InferenceSession(source, options, providers=["CPUExecutionProvider"])
