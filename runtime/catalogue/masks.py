"""Giving each scan its own subject's brain mask, and never another's."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ptrt.runtime.catalogue.grouping import bids_session
from ptrt.runtime.catalogue.listing import Entry, Grids, scan_files
from ptrt.runtime.catalogue.sessions import IGNORED, Catalogue, Session
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.declarations import Declaration
from ptrt.runtime.formats.names import BIDS_NAME, entities, scan_stem

NO_MASK = "the --mask folder has no brain mask on its grid; add one, named after the scan or subject"
_MASK = re.compile(r"(?P<owner>.*?)[-_. ]*(?<![a-z0-9])(?P<brain>(?:brain|bet)[-_]?)?mask", re.IGNORECASE)


class Masks:
    """Those in `folder`, or else those in the cohort whose names say brain: a bare `_mask` may be a tumour's."""

    def __init__(self, catalogue: Catalogue, folder: Path | None = None) -> None:
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder}: not a folder; a cohort takes a folder with a brain mask for each subject")
        root, self._given = folder or catalogue.root, folder is not None
        paths = (root / entry.path for entry, why in catalogue.unused if not entry.unreadable and why != IGNORED)
        self._by_owner: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in scan_files(root, frozenset({"derivatives", "sourcedata"})) if self._given else paths:
            if match := _MASK.fullmatch(stem := scan_stem(path)):
                owner = bids_session(stem) if BIDS_NAME.fullmatch(stem) else match["owner"]
                self._by_owner[path.parent.relative_to(root), owner].append(path)
        self._namesakes = Counter(session.name or session.folder.name for session in catalogue.sessions)

    def of(self, session: Session, scans: Sequence[Entry], grids: Grids) -> tuple[Path | None, ...]:
        """One for each scan. The first gives all of them their brain, so it may borrow from another on its grid."""
        first, *further = (self._on_its_grid(session, scan, grids) for scan in scans)
        sharing = (mask for scan, mask in zip(scans[1:], further, strict=True) if mask and grids.same(scans[0], scan))
        if not (leading := first or next(sharing, None)) and self._given:
            raise InputError(f"{scans[0].path.as_posix()}: {NO_MASK}")
        # The first scan's mask does not say where the brain lay in another, if the patient moved between the two.
        return leading, *(None if mask == first else mask for mask in further)

    def may_use(self, entry: Entry) -> bool:
        """Whether an image of the catalogue is named as a brain mask."""
        return not self._given and bool(self._fit(entry.stem, entry))

    def _on_its_grid(self, session: Session, scan: Entry, grids: Grids) -> Path | None:
        """A subject's mask is for the scans that it fits. One that fits none is kept, so that it is refused."""
        if (mask := self._named(session, scan)) is None or len(session.scans) == 1:
            return mask
        image = Entry(mask.absolute(), Declaration())
        return mask if grids.same(scan, image) or not any(grids.same(one, image) for one in session.scans) else None

    def _named(self, session: Session, scan: Entry) -> Path | None:
        folders, name = [scan.path.parent, session.folder], session.name or session.folder.name
        if self._given and name and self._namesakes[name] == 1:
            folders.append(Path())  # only a name that no other subject has can be matched across folders
        for folder in folders:
            is_its_own = len(folder.parts) > len(session.folder.parts) + 1  # as t1/A is, and t1 is not
            is_above = not session.name and session.folder.parts and not folder.parts  # where `t1` is anyone's
            owners = (name,) if is_above else (session.name, name, scan.stem, *[""] * is_its_own)
            masks = (mask for owner in owners for mask in self._by_owner.get((folder, owner), ()))
            fits = {mask: fit for mask in masks if (fit := self._fit(scan_stem(mask), scan))}
            best = [mask for mask, fit in fits.items() if fit == max(fits.values())]
            if len(best) > 1:
                raise InputError(f"{best[0]} and {best[1]} are both its brain mask; keep one of them")
            if best:
                return best[0]
        return None

    def _fit(self, mask: str, scan: Entry) -> int:
        """0 if its subject's mask is not this scan's, and more the more closely its name says that it is."""
        if BIDS_NAME.fullmatch(mask) and mask.endswith("_mask"):
            named = entities(mask)
            kinds = {named.pop(key).lower() for key in ("desc", "label") if key in named}
            is_brain = kinds == {"brain"} or (self._given and not kinds)
            agrees = named.items() <= entities(scan.stem).items() or not BIDS_NAME.fullmatch(scan.stem)
            return 2 * len(named) + bool(kinds) if is_brain and agrees else 0
        match = _MASK.fullmatch(mask)
        if not match or not (match["brain"] or self._given):
            return 0
        return (100 if match["owner"] == scan.stem else 2) + bool(match["brain"])
