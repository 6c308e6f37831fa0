"""What a file's name, folder and header say about whose scan it is and which contrast it shows."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ptrt.runtime.catalogue import listing
from ptrt.runtime.catalogue.sessions import Catalogue, is_plain
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED
from ptrt.runtime.formats.names import LABELS, ScanName, parse_name, scan_stem, tells_of_agent
from ptrt.runtime.formats.volumes import SYNTHETIC_MARK, is_synthetic, open_image

_SYNTHETIC_WORDS = r"syn|synth|synthetic|synthesi[sz]ed|fake|pred|predicted|prediction|gen|generated"
_CONTRAST = r"t1(?:[wn]|ce?)?|t2[wf]?|flair"
_SOURCES = rf"(?:{_CONTRAST})(?:\+(?:{_CONTRAST}))*"
_DESCRIPTION = re.compile(r"_desc-([a-z0-9]+)", re.IGNORECASE)
_SOURCE = re.compile(
    rf"(?<![a-z0-9]){_SOURCES}[-_]?to[-_]?(?=(?:{_CONTRAST})(?![a-z0-9]))"
    rf"|[-_]from[-_]?{_SOURCES}(?![a-z0-9])",
    re.IGNORECASE,
)
_DEVIATION = re.compile(r"_(?:sd|std)$|_desc-(?:synth)?(?:sd|std)_", re.IGNORECASE)
_TARGET = re.compile(SYNTHETIC_MARK.decode() + rf" ({'|'.join(CONTRASTS)})\b([^;]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    path: Path
    shown: str
    """The path from its folder's name down. Reports hold no more of it."""
    subject: tuple[str, ...]
    """One part if the file's name gives it, else the folders it lies in."""
    kind: str | None
    synthetic: bool
    """Its header or name says so."""
    slices: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    """A DICOM series' files."""
    folders: tuple[str, ...] = ()
    """If its name gives the subject, those that it lies in, other than the subject's own."""
    source: str | None = None
    """The contrast that it was made from, or the first of several, if its header or name says."""

    def same_subject(self, other: "Entry") -> bool:
        """`a/visit1` is `site/a/visit1`, but not `b/visit1`."""
        return all(a == b for a, b in zip(reversed(self.subject), reversed(other.subject), strict=False))


def is_deviation_map(path: Path) -> bool:
    return bool(_DEVIATION.search(scan_stem(path)))


def describe(path: Path, root: Path, label: str, contrast: str | None, also_drop: str | None = None) -> Entry:
    """Identify a file under `root`, which reports call `label`. `contrast` is for a path that gives none.

    Only known words are dropped from a name: a guess could pair two visits of one patient, which is worse than no pair.
    `also_drop`, a method's name, is one more such word, and allows any of them as a prefix too.
    """
    relative = path.relative_to(root)
    subject, kind, marked = _parse(scan_stem(path), also_drop)
    folders = []
    for folder in relative.parts[:-1]:
        folder_subject, folder_kind, folder_marked = _parse(folder, also_drop)
        marked |= folder_marked
        if not folder_subject:
            kind = kind or folder_kind
        elif folder != "anat":
            folders.append(folder if folder_kind else folder_subject)
    if len(folders) > 1 and folders[-1].startswith("ses-"):
        folders[-2:] = ["_".join(folders[-2:])]  # as a BIDS file name spells it
    root_subject, root_kind, _ = _parse(root.resolve().name, None)
    kind = kind or contrast or (None if root_subject else root_kind)
    parts = (subject,) if subject else tuple(folders) or (root_subject,)
    source = next(
        (_first_contrast(task[0]) for part in reversed(relative.parts) if (task := _SOURCE.search(part))), None
    )
    above = tuple(folder for folder in folders if folder != subject) if subject else ()
    return _with_header(Entry(path, f"{label}/{relative.as_posix()}", parts, kind, marked, (), above, source))


def describe_real(catalogue: Catalogue, label: str, contrast: str | None) -> Iterator[Entry]:
    """The catalogue has the last word on a scan's contrast, and on its subject unless its name is a plain one."""
    root, labels = catalogue.root, {scan for _, scan in catalogue.labels}

    def described(scan: listing.Entry) -> Entry:
        entry = describe(root / scan.path, root, label, contrast)
        kind = LABELS if scan in labels else None if scan.declared.other else scan.contrast or entry.kind
        return replace(entry, kind=kind, synthetic=entry.synthetic or scan.declared.synthetic, slices=scan.slices)

    for session in catalogue.sessions:
        own = describe(root / session.folder / f"{session.name}_t1.nii", root, label, None)
        for scan in session.scans:
            entry = described(scan)
            yield (
                replace(entry, subject=own.subject, folders=own.folders)
                if scan.contrast and not is_plain(scan)
                else entry
            )
    variants = {scan for session in catalogue.sessions for scan, _ in session.unread if scan.contrast}
    yield from (described(scan) for scan, _ in catalogue.unused if not scan.unreadable and scan not in variants)


def _with_header(entry: Entry) -> Entry:
    """ptrt's header outranks the name, which may be the source's. But a segmenter may copy a header to its labels."""
    with suppress(InputError):  # a damaged file is paired by its name, and reported when it is read
        image = open_image(entry.path)
        if is_synthetic(image):
            target = _TARGET.match(image.header["descrip"].item().decode("latin-1"))  # type: ignore[index]
            kind = target[1].lower() if target and entry.kind != LABELS else entry.kind
            return replace(entry, kind=kind, synthetic=True, source=_first_contrast(target[2]) if target else None)
    return entry


def _first_contrast(task: str) -> str | None:
    word = re.search(_CONTRAST, task, re.IGNORECASE)
    return word and parse_name(Path(f"{word[0]}.nii.gz")).kind


def _parse(stem: str, also_drop: str | None) -> tuple[str, str | None, bool]:
    """The subject, the kind, and whether the name calls itself synthetic."""
    marked = any(re.fullmatch(_SYNTHETIC_WORDS, value, re.IGNORECASE) for value in _DESCRIPTION.findall(stem))
    stem, sources = _SOURCE.subn("", _DESCRIPTION.sub("", stem))
    words = _SYNTHETIC_WORDS + (f"|{re.escape(also_drop)}" if also_drop else "")
    # At the end, or just before the contrast: elsewhere the word may belong to the subject's name.
    pattern = rf"(?:^|[-_. ])(?:{words})(?=(?:[-_. ](?:{_CONTRAST}|seg))?$)"
    if also_drop:
        pattern += rf"|^(?:{words})[-_. ]"
    stem, found = re.subn(pattern, "", stem, flags=re.IGNORECASE)
    name = parse_name(Path(f"{stem}.nii.gz")) if stem else ScanName("", None)
    parts = (part for part in name.subject.split("_") if name.kind != ENHANCED or not tells_of_agent(part))
    return "_".join(parts), name.kind, marked or bool(sources or found)
