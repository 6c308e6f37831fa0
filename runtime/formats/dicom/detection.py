"""Telling DICOM from other files, without pydicom."""

import os
import re
from pathlib import Path

from ptrt.runtime.formats.names import DICOM_SUFFIXES, scan_suffix


def starts_as_dicom(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(132)
    # Old archives drop the preamble and start at one of the first few tags.
    return start[128:] == b"DICM" or bool(re.match(rb"[\x02\x08]\x00[\x00-\x18]\x00", start))


def is_dicom(path: Path) -> bool:
    """Whether to read it as a series: a folder, or a file that is DICOM by its suffix or its first bytes."""
    if os.path.isdir(path) or path.suffix.lower() in DICOM_SUFFIXES:  # noqa: PTH112 (Path.is_dir raises for a long name)
        return True
    try:
        return scan_suffix(path) is None and path.is_file() and starts_as_dicom(path)
    except OSError:
        return False  # whoever opens it next says why
