"""Finding a cohort's real scans, whose they are, and what their results are called."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ptrt.runtime.catalogue.subjects import scan_files
from ptrt.runtime.cohort import bids
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED
from ptrt.runtime.formats.names import LABELS, parse_name, scan_stem
from ptrt.runtime.formats.nifti_writing import deviation_path
from ptrt.runtime.formats.volumes import is_synthetic, open_image

_SYNTHETIC = re.compile(r"(?:^|[_. ]|(?<!sub)(?<!ses)-)(?:synth(?:etic|sd)?|fake)(?![a-z0-9])", re.IGNORECASE)
_LABELS = re.compile(
    r"(?<![a-z0-9])(?:(?:brain)?masks?|(?:d|prob)?segm?|segmentations?|labels?|roi)(?![a-z0-9])", re.IGNORECASE
)
_BRATS_2023 = {"t1": "t1n", "t2": "t2w", "flair": "t2f"}
_WHY = {ENHANCED: "contrast-enhanced", LABELS: "a mask or label map"}


@dataclass(frozen=True)
class Found:
    """A real scan."""

    path: Path
    """From the cohort's folder."""
    folder: Path
    """The subject's, from the cohort's folder."""
    subject: str
    contrast: str | None
    is_bids: bool = False

    def result_names(self, target: str) -> tuple[str, str]:
        """The synthetic scan and its deviation map, from the output folder, spelt as the source is."""
        if self.is_bids:
            image, deviation = (bids.derived_name(self.path, target, desc) for desc in ("synth", "synthsd"))
        else:
            image = f"{self._respelt(target)}.nii.gz"
            deviation = deviation_path(Path(image)).name
        return (self.folder / image).as_posix(), (self.folder / deviation).as_posix()

    def _respelt(self, target: str) -> str:
        ending = scan_stem(self.path)[len(self.subject) :]
        word = ending.lstrip("-_. ")
        if not word:
            return f"{self.subject}_{target}"
        if word in ("t1n", "t2f") or ending == "-t2w":
            target = _BRATS_2023[target]
        elif word in ("T1w", "T2w"):
            target = bids.SUFFIXES[target]
        elif word.isupper():
            target = target.upper()
        return self.subject + ending.removesuffix(word) + target


def discover(root: Path, out: Path) -> tuple[list[Found], list[tuple[str, str]]]:
    """The real scans, and every other image with the reason that it is not used."""
    is_bids, results = bids.is_dataset(root), out.resolve()
    if is_bids:
        subjects = (folder for folder in sorted(root.glob("sub-*")) if folder.is_dir())
        paths = [path for folder in subjects for path in scan_files(folder) if path.parent.name == "anat"]
    else:
        paths = list(scan_files(root, frozenset({"derivatives"})))
    found, ignored = [], []
    for path in paths:
        if path.parent.resolve().is_relative_to(results):
            continue
        relative = path.relative_to(root)
        entry = "synthetic" if _is_synthetic(root, relative) else (_in_bids if is_bids else _by_name)(relative)
        if isinstance(entry, Found):
            found.append(entry)
        else:
            ignored.append((relative.as_posix(), entry))
    named: dict[Path, set[str]] = {}
    for entry in found:
        if entry.contrast:
            named.setdefault(entry.folder, set()).add(entry.subject)
    extras = {entry for entry in found if not entry.contrast and _is_extra(entry, named.get(entry.folder, set()))}
    ignored += [(entry.path.as_posix(), "another image of a subject whose scans are named") for entry in extras]
    return [entry for entry in found if entry not in extras], sorted(ignored)


def refuse_real_scans_in(out: Path, root: Path) -> None:
    """Results keep the names of real scans, so only their folder keeps the two apart."""
    remedy = "synthetic scans are kept apart from real ones, so choose a new folder"
    if root.resolve().is_relative_to(out.resolve()):
        raise OutputError(f"{out}: holds the input; {remedy}")
    for path in scan_files(out) if out.is_dir() else ():
        with suppress(InputError):  # unreadable: if it is in a result's way, that case says so
            if not _LABELS.search(scan_stem(path)) and not is_synthetic(open_image(path)):
                raise OutputError(f"{out}: holds {path.relative_to(out)}, which ptrt did not make; {remedy}")


def _is_synthetic(root: Path, path: Path) -> bool:
    """Other tools leave no mark in the header, so the name and the folders count too."""
    if _SYNTHETIC.search(scan_stem(path)) or any(map(_SYNTHETIC.fullmatch, path.parent.parts)):
        return True
    try:
        return is_synthetic(open_image(root / path))
    except InputError:
        return False  # its case fails, and says why


def _in_bids(path: Path) -> Found | str:
    contrast = next((contrast for contrast in CONTRASTS if bids.SUFFIXES[contrast] == bids.suffix(path)), None)
    if not bids.NAME.fullmatch(scan_stem(path)):
        return "not a BIDS name"
    if contrast is None:
        return _WHY[LABELS] if _LABELS.search(bids.suffix(path)) else "not T1w, T2w or FLAIR"
    # Asked of the name as a T1w, so that a T2w or FLAIR with a `ce` entity is caught too.
    if parse_name(Path(bids.derived_name(path, "t1"))).kind == ENHANCED or parse_name(path).kind == ENHANCED:
        return _WHY[ENHANCED]
    if bids.entities(path).get("part", "mag") != "mag":
        return "not a magnitude image"
    return Found(path, path.parent, bids.session(path), contrast, is_bids=True)


def _by_name(path: Path) -> Found | str:
    (subject, kind), folder = parse_name(path), path.parent
    if _LABELS.search(scan_stem(path)) or _LABELS.fullmatch(folder.name):
        kind = LABELS
    # In t1/A.nii.gz and t2/A.nii.gz the folder gives the contrast, and both are of one subject.
    folder_subject, folder_kind = parse_name(Path(folder.name))
    if folder_kind == ENHANCED:
        kind = ENHANCED
    elif folder_kind and not folder_subject:
        kind, folder = kind or folder_kind, folder.parent
    return _WHY[kind] if kind in _WHY else Found(path, folder, subject, kind)


def _is_extra(entry: Found, subjects: set[str]) -> bool:
    """A_adc beside A_t1, or A/adc beside A/t1, is not a subject of its own."""
    if "" in subjects and entry.folder.parts:
        return True
    name = entry.subject
    return name in subjects or any(name[: gap.start()] in subjects for gap in re.finditer(r"(?<=.)[-_. ]", name))
