"""The public name for reading a DICOM series."""

from ptrt.runtime.formats.dicom.reading import read_series

__all__ = ["read_series"]
