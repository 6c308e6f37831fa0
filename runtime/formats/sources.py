"""Whatever a caller gives as input: a file, a DICOM series or a loaded image, with an optional mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.declarations import declared
from ptrt.runtime.formats.dicom.detection import is_dicom
from ptrt.runtime.formats.sidecars import Sidecars
from ptrt.runtime.formats.volumes import BYTES, ScanLike, as_path, is_synthetic, member_files, read_scan
from ptrt.runtime.imaging.scan import Scan


@dataclass(frozen=True)
class Source:
    scan: Scan
    mask: Scan | None
    named: str | None
    """The contrast that it declares."""
    series: Any
    """The DICOM series, if it is one."""
    files: tuple[Path, ...]
    """All that was read, which no output may replace."""
    enhanced: bool = False
    """Whether it declares a contrast agent, which makes a T1 a T1c."""
    synthetic: bool = False
    notes: tuple[str, ...] = ()
    """How it was chosen, if ptrt chose it."""


def read_source(
    given: ScanLike, mask: ScanLike | None = None, *, slices: Sequence[Path] = (), name: str = "the image"
) -> Source:
    """`slices` picks one DICOM series' files from a folder that holds several. `name` is for what has no path."""
    series = None
    if isinstance(given, BYTES):
        path = None
    elif isinstance(given, SpatialImage):
        path = Path(file) if (file := given.get_filename()) else None
    elif is_dicom(path := as_path(given, "the scan")):
        from ptrt.runtime.formats.dicom.reading import read_series

        series = read_series(path, slices)
    scan = read_scan(series.image if series else given, str(path or name))
    said = declared(path, series.tags if series else None, sidecars := Sidecars())
    if said.other:
        remedy = "rename it if that is wrong, else give" if said.other.endswith(("name", "folder")) else "give"
        raise InputError(f"{scan.name}: is {said.other}; {remedy} a T1, T1c, T2 or FLAIR magnitude image")
    mask_scan = None if mask is None else read_scan(mask, "the mask")
    files = (
        *(series.files if series else member_files(scan.image)),
        *(sidecars.files(path) if path and not series else ()),
        *(member_files(mask_scan.image) if mask_scan else ()),
    )
    return Source(
        scan, mask_scan, said.contrast, series, files, said.enhanced, said.synthetic or is_synthetic(scan.image)
    )


def check_one_patient(sources: Sequence[Source]) -> None:
    """Refuse DICOM series of two patients. Two studies of one patient may be given on purpose."""
    for first, second in combinations((source for source in sources if source.series), 2):
        from ptrt.runtime.formats.dicom.files import Patient, are_several, parsing

        with parsing(second.files[0]):
            if are_several(Patient.of(source.series.header) for source in (first, second)):
                raise InputError(
                    f"{second.scan.name}: has another patient ID, name or birth date than {first.scan.name}; "
                    "give one patient's scans, or convert them to NIfTI if the tags are wrong"
                )
