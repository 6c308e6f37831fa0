"""Scan in, scan out. The public names load on first use, so that importing one small module stays cheap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptrt.runtime.core.errors import (
    AccuracyError,
    BackendUnavailable,
    BundleError,
    InputError,
    OutOfMemory,
    OutputError,
    PtrtError,
    Refusal,
)

if TYPE_CHECKING:
    from ptrt.runtime.bundle.graphs import Graph
    from ptrt.runtime.bundle.manifest import Bundle
    from ptrt.runtime.core.tasks import Task
    from ptrt.runtime.synthesis import Synthesis
    from ptrt.runtime.synthesizer import Synthesizer

__all__ = [
    "AccuracyError",
    "BackendUnavailable",
    "Bundle",
    "BundleError",
    "Graph",
    "InputError",
    "OutOfMemory",
    "OutputError",
    "PtrtError",
    "Refusal",
    "Synthesis",
    "Synthesizer",
    "Task",
]
_MODULES = {
    "Bundle": "bundle.manifest",
    "Graph": "bundle.graphs",
    "Synthesis": "synthesis",
    "Synthesizer": "synthesizer",
    "Task": "core.tasks",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("ptrt")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
