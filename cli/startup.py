"""Shortening start-up in ways that only a program, and not a library, may."""

import atexit
import gc
import importlib
import os
import sys

OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports make tens of thousands, and none is garbage


def import_lean() -> None:
    """Import NumPy and nibabel without the parts that synthesis does not use."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the network's cores
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # the last collection would only free what the system is about to
    # nibabel imports these if they are installed, which takes longer than reading a scan.
    unneeded = [name for name in ("pydicom", "scipy", "h5py") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unneeded))  # type: ignore[arg-type]
    try:
        importlib.import_module("nibabel")
    finally:
        for name in unneeded:
            del sys.modules[name]
