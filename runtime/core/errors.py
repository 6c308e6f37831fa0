"""The errors ptrt raises on purpose. Each message is one line: the file, the cause and the remedy."""

import importlib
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


class AccuracyError(PtrtError):
    """A graph or back end gave an answer that cannot be trusted."""


def install_hint(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in the ptrt checkout"


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or refuse and name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendUnavailable(f"{purpose} needs {module} ({error}); {install_hint(extra)}") from error
