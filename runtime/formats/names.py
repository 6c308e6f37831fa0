"""A file's name: its suffix, its BIDS entities, and what it says about the scan."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.core.tasks import ENHANCED
from ptrt.runtime.formats.words import COMPLEX, PHASE, Words, read_words

LABELS = "seg"

SCAN_SUFFIXES = (
    *(".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img", ".mgz", ".mgh"),
    *(".nrrd", ".nhdr", ".mha", ".mhd"),
)
UNREAD_FORMATS = {
    **dict.fromkeys((".mnc", ".mnc.gz", ".mnc2"), "MINC"),
    **dict.fromkeys(("+orig.head", "+acpc.head", "+tlrc.head", ".head"), "AFNI"),
    **dict.fromkeys((".mif", ".mif.gz", ".mih"), "MRtrix"),
    **dict.fromkeys((".nii.bz2", ".nii.zst", ".nii.xz", ".nii.zip"), "NIfTI with that compression"),
    **dict.fromkeys((".gipl", ".gipl.gz"), "GIPL"),
    ".par": "PAR/REC",
    ".vmr": "BrainVoyager",
}
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

BIDS_NAME = re.compile(r"sub-[a-zA-Z0-9+]+(?:_[a-z]+-[a-zA-Z0-9+]+)*_[a-zA-Z0-9]+")
_LAST_WORD = re.compile(r"(?<![a-z0-9])[a-z0-9]+$", re.IGNORECASE)
_SYNTHETIC = re.compile(r"(?:^|[_. ]|(?<!sub)(?<!ses)-)(?:synth(?:etic|sd)?|fake)(?![a-z0-9])", re.IGNORECASE)
_PARTS = {"phase": PHASE, "real": COMPLEX, "imag": COMPLEX}


class ScanName(NamedTuple):
    subject: str
    """The name without its suffix and the words that describe the scan. Empty for a file called `t1.nii.gz`."""
    kind: str | None
    """A contrast, LABELS, or None where the name gives neither."""


def scan_suffix(path: Path) -> str | None:
    """The suffix of an image file that ptrt reads, in lower case."""
    return _suffix(path, SCAN_SUFFIXES)


def unread_format(path: Path) -> str | None:
    """The name of the file's format, if it is an image that ptrt cannot read."""
    return UNREAD_FORMATS.get(_suffix(path, tuple(UNREAD_FORMATS)) or "")


def scan_stem(path: Path) -> str:
    suffix = _suffix(path, (*SCAN_SUFFIXES, *UNREAD_FORMATS, *DICOM_SUFFIXES))
    return path.name[: len(path.name) - len(suffix or "")]


def _suffix(path: Path, suffixes: tuple[str, ...]) -> str | None:
    name = path.name.lower()
    return next((suffix for suffix in suffixes if name.endswith(suffix)), None)


def entities(stem: str) -> dict[str, str]:
    """The key-value pairs of a BIDS name, in its order."""
    return dict(part.split("-", 1) for part in stem.split("_")[:-1] if "-" in part)


def last_word(stem: str) -> tuple[str, str]:
    """What precedes the last word, without the separator, and the word."""
    match = _LAST_WORD.search(stem)
    return (stem[: match.start()].rstrip("-_. "), match[0]) if match else (stem, "")


def says_synthetic(stem: str) -> bool:
    return bool(_SYNTHETIC.search(stem))


def name_words(stem: str) -> Words:
    """In a BIDS name only the suffix and a few entities describe the scan: `sub-gad_ses-post_T1w` is a plain T1."""
    if BIDS_NAME.fullmatch(stem):
        subject, suffix = last_word(stem)
        words = replace(read_words(suffix), before=subject, after=())
    else:
        words = read_words(stem)
    named = entities(stem)
    if "ce" in named:
        words = replace(words, enhanced=not named["ce"].lower().startswith(("no", "pre", "false", "without")))
    for key in ("acq", "rec"):
        if key in named and words.enhanced is None:
            value = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", named[key])
            words = replace(words, enhanced=read_words(value, has_subject=False).enhanced)
    return replace(words, other=words.other or _PARTS.get(named.get("part", "")))


def tells_of_agent(entity: str) -> bool:
    """Such as `ce-gad` or `acq-post`."""
    return bool(name_words(f"sub-0_{entity}_T1w").enhanced) and "-" in entity


def with_agent(contrast: str | None, enhanced: bool | None) -> str | None:
    """An agent makes a T1 a T1c. It leaves a T2 or FLAIR what it is."""
    return ENHANCED if contrast == "t1" and enhanced else contrast


def parse_name(path: Path) -> ScanName:
    """By the name alone. `declarations.declared` also asks the folder, the sidecars and DICOM's tags."""
    stem = scan_stem(path)
    subject, word = last_word(stem)
    if word.lower() in (LABELS, "dseg"):
        return ScanName(subject, LABELS)
    words = name_words(stem)
    if not words.contrast or words.other or words.labels:
        return ScanName(stem, None)
    return ScanName("_".join(filter(None, (words.before, *words.after))), with_agent(words.contrast, words.enhanced))
