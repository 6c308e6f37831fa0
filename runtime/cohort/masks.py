"""Giving each scan its own subject's brain mask, and never another's."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ptrt.runtime.catalogue.subjects import scan_files
from ptrt.runtime.cohort import bids
from ptrt.runtime.cohort.discovery import Found
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import scan_stem

_MASK = re.compile(r"(?P<owner>.*?)[-_. ]*(?<![a-z0-9])(?P<brain>(?:brain|bet)[-_]?)?mask", re.IGNORECASE)


class Masks:
    """Those in `folder`, or else those in the cohort whose names say brain: a bare `_mask` may be a tumour's."""

    def __init__(self, root: Path, folder: Path | None, scans: Sequence[Found]) -> None:
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder}: not a folder; a cohort takes a folder with a brain mask for each subject")
        self._root, self._required = folder or root, folder is not None
        self._by_folder: dict[Path, list[Path]] = defaultdict(list)
        for path in scan_files(self._root, frozenset({"derivatives", "sourcedata"})):
            if _MASK.fullmatch(scan_stem(path)):
                self._by_folder[path.parent.relative_to(self._root)].append(path)
        self._namesakes = Counter(subject for _, subject in {(scan.folder, scan.subject) for scan in scans})

    def of(self, scan: Found) -> Path | None:
        folders = [scan.path.parent, scan.folder]
        if self._required and scan.subject and self._namesakes[scan.subject] == 1:
            folders.append(Path())  # only a name that no other subject has can be matched across folders
        for folder in folders:
            fits = {mask: fit for mask in self._by_folder.get(folder, ()) if (fit := self._fit(mask, scan))}
            best = [mask for mask, fit in fits.items() if fit == max(fits.values())]
            if len(best) > 1:
                raise InputError(f"{best[0]} and {best[1]} are both its brain mask; keep one of them")
            if best:
                return best[0]
        if self._required:
            raise InputError("the --mask folder has no brain mask for it; add one, named after the scan or subject")
        return None

    def _fit(self, mask: Path, scan: Found) -> int:
        """0 if the mask is not this scan's, and more the more closely its name says that it is."""
        if scan.is_bids:
            named = bids.entities(mask)
            kinds = {named.pop(key).lower() for key in ("desc", "label") if key in named}
            is_brain = kinds == {"brain"} or (self._required and not kinds)
            agrees = bids.session(mask) == scan.subject and named.items() <= bids.entities(scan.path).items()
            return 2 * len(named) + bool(kinds) if is_brain and agrees else 0
        match = _MASK.fullmatch(scan_stem(mask))
        if not match or not (match["brain"] or self._required):
            return 0
        closeness = {scan.subject: 2, scan_stem(scan.path): 4}.get(match["owner"], 0)
        return closeness and closeness + bool(match["brain"])
