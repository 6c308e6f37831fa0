"""What a cohort's results are called, and where they may go."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nibabel import Nifti1Image

from ptrt.runtime.catalogue.listing import Entry, scan_files
from ptrt.runtime.catalogue.sessions import BIDS_SUFFIXES, Session, is_plain
from ptrt.runtime.cohort import bids
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.formats.names import last_word, name_words, scan_stem
from ptrt.runtime.formats.nifti_writing import deviation_path, on_grid_of
from ptrt.runtime.formats.volumes import is_synthetic, open_image
from ptrt.runtime.imaging.scan import Scan

BRATS_WORDS = {"t1": "t1", "t1c": "t1ce", "t2": "t2", "flair": "flair"}
_BRATS_2023 = {"t1": "t1n", "t1c": "t1c", "t2": "t2w", "flair": "t2f"}


def result_names(session: Session, scan: Entry, target: str, *, is_bids: bool) -> tuple[str, str]:
    """The synthetic scan and its deviation map, from the output folder, spelt as `scan` is."""
    if is_bids:
        image, deviation = (bids.derived_name(scan.stem, target, desc) for desc in ("synth", "synthsd"))
    else:
        image = f"{_respelt(session, scan, target)}.nii.gz"
        deviation = deviation_path(Path(image)).name
    return (session.folder / image).as_posix(), (session.folder / deviation).as_posix()


def _respelt(session: Session, scan: Entry, target: str) -> str:
    subject, word = last_word(scan.stem)
    spelt = BRATS_WORDS[target]
    if word in ("t1n", "t2f") or scan.stem.endswith(("-t2w", "-t1c")):
        spelt = _BRATS_2023[target]
    elif word in ("T1w", "T2w"):
        spelt = "T1ce" if target == "t1c" else BIDS_SUFFIXES[target]
    elif word.isupper() and name_words(word).contrast:
        spelt = spelt.upper()
    if is_plain(scan) and not name_words(subject + "_t1").enhanced:
        return scan.stem.removesuffix(word) + spelt
    if sum(other.contrast == scan.contrast for other in session.scans) > 1:  # each repeat gives a result
        return "_".join([*scan.path.relative_to(session.folder).parent.parts, scan.stem, spelt])
    return f"{session.name}_{spelt}" if session.name else spelt


def dicom_folder(image: str) -> str:
    return image.removesuffix(".nii.gz") + "_dicom"


def real_image(scan: Scan, what: str) -> Nifti1Image:
    """Without the mark of a synthetic scan, and without any text from its source's header."""
    return on_grid_of(scan.image, scan.voxels, f"ptrt prepared {what}".encode())


def unused_lines(unused: Sequence[tuple[str, str]]) -> Iterator[str]:
    """From names and reasons, a line for each reason."""
    first = {reason: name for name, reason in reversed(unused)}
    for reason, count in Counter(reason for _, reason in unused).items():
        yield f"not used: {first[reason]}{f' and {count - 1} more' * (count > 1)} ({reason})"


def refuse_real_scans_in(out: Path, root: Path, is_own: Callable[[Path], bool] = lambda path: False) -> None:
    """Results keep the names of real scans, so only their folder keeps the two apart."""
    remedy = "synthetic scans are kept apart from real ones, so choose a new folder"
    if root.resolve().is_relative_to(out.resolve()):
        raise OutputError(f"{out}: holds the input; {remedy}")
    for path in scan_files(out) if out.is_dir() else ():
        with suppress(InputError):  # unreadable: if it is in a result's way, that case says so
            if not (is_own(path) or name_words(scan_stem(path)).labels or is_synthetic(open_image(path))):
                raise OutputError(f"{out}: holds {path.relative_to(out)}, which ptrt did not make; {remedy}")
