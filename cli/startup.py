"""Shortening start-up in ways that only a program, and not a library, may."""

import importlib
import os
import sys


def import_lean() -> None:
    """Import NumPy and nibabel without the parts that synthesis does not use."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the network's cores
    # nibabel imports these if they are installed, which takes longer than reading a scan.
    unneeded = [name for name in ("pydicom", "scipy", "h5py") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unneeded))  # type: ignore[arg-type]
    try:
        importlib.import_module("nibabel")
    finally:
        for name in unneeded:
            del sys.modules[name]
