"""Whatever a caller gives as input: a file, a DICOM series or a loaded image, with an optional mask."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED
from ptrt.runtime.formats.names import parse_name, says_enhanced
from ptrt.runtime.formats.volumes import ScanLike, member_files, read_scan
from ptrt.runtime.imaging.scan import Scan


@dataclass(frozen=True)
class Source:
    scan: Scan
    mask: Scan | None
    named: str | None
    """The contrast that its file name gives."""
    series: Any
    """The DICOM series, if it is one."""
    files: tuple[Path, ...]
    """All that was read, which no output may replace."""
    enhanced: bool = False
    """Whether it declares a contrast agent, which makes a T1 a T1c."""


def read_source(given: ScanLike, mask: ScanLike | None = None) -> Source:
    series, kind = None, None
    path = given.get_filename() if isinstance(given, SpatialImage) else given
    if not isinstance(given, SpatialImage) and (os.path.isdir(given) or Path(given).suffix.lower() == ".dcm"):  # noqa: PTH112
        from ptrt.runtime.formats.dicom.reading import read_series

        series = read_series(Path(given))
        labels = (Path(given).name, *(series.header.get(tag) or "" for tag in ("SeriesDescription", "ProtocolName")))
        kind = ENHANCED if any(says_enhanced(str(label)) for label in labels) else None
    elif path:
        kind = parse_name(Path(path)).kind
    scan = read_scan(series.image if series else given, str(path or "the image"))
    mask_scan = None if mask is None else read_scan(mask, "the mask")
    files = [
        *(series.files if series else member_files(scan.image)),
        *(member_files(mask_scan.image) if mask_scan else ()),
    ]
    enhanced = kind == ENHANCED or bool(series and series.contrast_enhanced)
    return Source(scan, mask_scan, kind if kind in CONTRASTS else None, series, tuple(files), enhanced)
