"""What a file's name says about its contrast."""

import re
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.core.tasks import ENHANCED

LABELS = "seg"

SCAN_SUFFIXES = (".nii.gz", ".nii", ".hdr.gz", ".hdr", ".img.gz", ".img", ".mgz", ".mgh")

_LAST_WORD = re.compile(r"(?P<subject>.*?)[-_. ]*(?<![a-z0-9])(?P<word>[a-z0-9]+)", re.IGNORECASE)
_KINDS = {
    **dict.fromkeys(("t1", "t1w", "t1n"), "t1"),
    **dict.fromkeys(("t2", "t2w"), "t2"),
    **dict.fromkeys(("flair", "t2f", "t2flair"), "flair"),
    **dict.fromkeys(("seg", "dseg"), LABELS),
}
# T1ce, t1c, T1Gd, T1w+C, t1_mprage_post and BIDS's ce-<agent> entity; but sub-c_T1w and ses-post_T1w are plain.
_ENHANCED = re.compile(
    r"(?<![a-z0-9])(?:t1w?[-_. +]*(?:ce?|km|gd|gado?|post(?:contrast|gad)?|contrast)|ce[-_]?t1w?|ct1"
    r"|t1w?[-_. ].*(?<![a-z0-9])(?:ce|gd|gado?|post(?:contrast|gad)?)"
    r"|(?:gd|gado?|acq-post|post[-_]?(?:contrast|gad))[-_. ]t1w?|ce-(?!no|pre|false)[a-z0-9]+_.*t1w)(?![a-z0-9])",
    re.IGNORECASE,
)


class ScanName(NamedTuple):
    subject: str
    """The name without its contrast word and suffix. Empty for a file called just `t1.nii.gz`."""
    kind: str | None
    """A contrast, LABELS, or None where the name does not say."""


def scan_suffix(path: Path) -> str | None:
    """The file's image suffix, in lower case."""
    return next((suffix for suffix in SCAN_SUFFIXES if path.name.lower().endswith(suffix)), None)


def scan_stem(path: Path) -> str:
    return path.name[: len(path.name) - len(scan_suffix(path) or "")]


def says_enhanced(text: str) -> bool:
    return bool(_ENHANCED.search(text))


def parse_name(path: Path) -> ScanName:
    """Read a BraTS (2018 to 2023) or BIDS name, where the contrast is the last word."""
    stem = scan_stem(path)
    match = _LAST_WORD.fullmatch(stem)
    kind = _KINDS.get(match["word"].lower()) if match else None
    if kind in (None, "t1") and says_enhanced(stem):
        kind = ENHANCED
    return ScanName(match["subject"] if match and kind else stem, kind)
