"""The public names for writing a DICOM series."""

from ptrt.runtime.formats.dicom.writing import check_output_folder, write_series

__all__ = ["check_output_folder", "write_series"]
