"""The errors ptrt raises on purpose. Each message is one line: the file, the cause and the remedy."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class PtrtError(Exception):
    """Something failed that the caller could not have prevented. Exit status 1."""


class Refusal(PtrtError):
    """The request cannot be served as given, and nothing was written. Exit status 2."""


class InputError(Refusal):
    """A scan, mask, folder or option is unusable."""


class OutputError(Refusal):
    """A result cannot be written where it was asked for."""


class BundleError(Refusal):
    """A bundle or checkpoint is missing, damaged, too new or lacks what was asked of it."""


class BackendUnavailable(Refusal):
    """A back end or optional library cannot run on this machine."""


class OutOfMemory(PtrtError):
    """The machine has too little free memory for this scan."""


class AccuracyError(PtrtError):
    """A graph or back end gave an answer that cannot be trusted."""


@contextmanager
def needing_memory(name: str) -> Iterator[None]:
    """Turn a failed allocation into a one-line error. ONNX Runtime and PyTorch report theirs only in words."""
    try:
        yield
    except Exception as error:
        words = ("bad_alloc", "bad allocation", "failed to allocate", "allocate memory", "out of memory")
        worded = not isinstance(error, PtrtError) and any(word in str(error).lower() for word in words)
        if not (isinstance(error, MemoryError) or worded):
            raise
        raise OutOfMemory(
            f"{name}: ran out of memory; free some, ask the job for more, or use fewer --threads"
        ) from error


@contextmanager
def as_exit_status() -> Iterator[None]:
    """For a command: an error becomes one line on standard error."""
    try:
        with needing_memory("this command"):
            yield
    except PtrtError as error:
        print("ptrt:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in the ptrt checkout"


def require(module: str, extra: str, purpose: str, remedy: str | None = None) -> ModuleType:
    """Import an optional library, or refuse and name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendUnavailable(f"{purpose} needs {module} ({error}); {remedy or install_hint(extra)}") from error
