"""A folder that holds one exam: which of its scans a contrast is made from, and an account of that choice."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from os import PathLike
from pathlib import Path

from ptrt.runtime.catalogue.choosing import Chooser, lost_source
from ptrt.runtime.catalogue.listing import Entry, Grids
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.catalogue.sessions import NOT_NAMED, Catalogue, Session, read_catalogue
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS, UNENHANCED, contrast_named, display
from ptrt.runtime.formats.sidecars import Sidecars
from ptrt.runtime.formats.sources import Source, read_source
from ptrt.runtime.formats.volumes import ScanLike

Named = tuple[str | None, Source]
Recognise = Callable[[Source], str]
"""Tells a scan's contrast from its image, or refuses it."""


def open_exam(folder: Path, network: Network, recognise: Recognise) -> "ExamFolder | None":
    """None if the folder is one DICOM series, with no file beside it that may be another contrast."""
    catalogue = read_catalogue(folder, is_owned=True)
    # DICOM that could not be sorted into series counts too: the series' reader says what is wrong with it.
    series = [one for one in _entries(catalogue) if one.slices or (one.unreadable and (folder / one.path).is_dir())]
    if len(series) == 1:
        # An unnamed file among the slices is their conversion. One beside their folder may be anything.
        alike = {series[0].contrast, *[None] * (folder / series[0].path).is_file()}
        scans = (scan for one in catalogue.sessions for scan in (*one.scans, *dict(one.unread)))
        if all(scan == series[0] or scan.contrast in alike for scan in scans):
            return None
    return ExamFolder(catalogue, network, recognise)


class ExamFolder:
    """For one call of `read`."""

    def __init__(self, catalogue: Catalogue, network: Network, recognise: Recognise) -> None:
        self._catalogue, self._root, self._network, self._recognise = catalogue, catalogue.root, network, recognise
        self._passed_over = dict(catalogue.unused)
        self._scans = [scan for session in catalogue.sessions for scan in session.scans]
        self._scans += [scan for scan, reason in catalogue.unused if reason == NOT_NAMED]
        self._named = [session for session in catalogue.sessions if not session.scans or session.scans[0].contrast]
        self._session = self._named[0] if len(self._named) == 1 else Session(Path(), "", "")
        self._said: dict[Entry, str | None] = {}  # the caller's picks
        self._corrected: set[str | None] = set()  # what those that the caller renamed had declared
        self._seen: set[Entry] = set()  # those whose contrast only the image told

    def read(
        self,
        others: Sequence[tuple[str | None, ScanLike]],
        source: str | None,
        target: str | None,
        mask: ScanLike | None,
    ) -> tuple[list[Named], str]:
        """The sources, of which the first gives the grid and carries the notes, and the contrast to make."""
        added = [
            (said, read_source(other))
            for said, other in ((contrast_named(said), other) for said, other in others)
            if not self._pick(said, other)
        ]
        self._keep_one_exam()
        taken = {said or given.named for said, given in added}
        self._name_the_rest(taken, source)
        self._keep(lambda scan: scan.contrast not in taken, "--with gives that contrast")
        picked = {scan.contrast for scan in self._said}
        self._keep(lambda scan: scan in self._said or scan.contrast not in picked, "--with picks another")
        present = {scan.contrast for scan in self._scans}
        present |= {scan.contrast for one in self._named for scan in (*one.scans, *dict(one.unread))} - self._corrected
        if source:
            self._keep(lambda scan: scan in self._said or scan.contrast == source, "--from names another contrast")
        target = target or self._default_target((picked if source else present) | taken, source)
        if wrong := next((scan for scan in self._said if scan.contrast == target), None):
            raise InputError(f"{self._root / wrong.path}: is already {display(target)}; choose another with --to")
        self._keep(lambda scan: scan.contrast != target, f"a real {display(target)}; the result is made without it")
        grids = Grids(self._root)
        chosen = self._choose(grids, source, target)
        if not source and (lost := lost_source(self._session, chosen, [target, *filter(None, taken)])):
            raise InputError(f"{self._root}: {lost}")
        masks: list[ScanLike | None] = list(Masks(self._catalogue).of(self._session, chosen, grids))
        masks[0] = masks[0] if mask is None else mask
        with ThreadPoolExecutor(len(chosen)) as pool:
            (said, first), *further = pool.map(self._source, chosen, masks)
        # No scan of the exam may be overwritten, used or not.
        real = [entry for entry in _entries(self._catalogue) if not entry.declared.synthetic]
        files = [file for entry in real for file in entry.slices or [self._root / entry.path]]
        sidecars = Sidecars()
        files += [file for entry in real if not entry.slices for file in sidecars.files(self._root / entry.path)]
        first = replace(first, files=(*first.files, *files), notes=tuple(self._notes(chosen, masks)))
        return [(said, first), *further, *added], target

    def _keep_one_exam(self) -> None:
        """The caller's picks outrank what names suggest, but not what DICOM states."""
        rivals = list({scan.study: scan for scan in reversed(self._scans) if scan.study}.values())
        cause, remedy = "are not of one patient and study", "give a folder with one exam"
        if len(rivals) < 2:
            rivals = [(one.scans or one.unread[0])[0] for one in self._named]
            if len(rivals) > 1 and self._said:
                return self._keep(lambda scan: scan in self._said, "it may be another exam's, and --with picks others")
            cause, remedy = f"{cause}, by their names", f"{remedy}, or pick each scan with --with"
        if len(rivals) > 1:
            first, second = sorted(scan.path.as_posix() for scan in rivals)[:2]
            raise InputError(f"{self._root}: {first} and {second} {cause}; {remedy}, or use `ptrt batch` for many")

    def _pick(self, said: str | None, other: ScanLike) -> bool:
        """Take the scan that `other` names, if it is one of this exam's. Any slice names its series."""
        if not isinstance(other, str | PathLike):
            return False
        wanted = os.path.realpath(other)
        for scan in (*self._scans, *(scan for one in self._named for scan, _ in one.unread if not scan.unreadable)):
            if any(os.path.realpath(path) == wanted for path in (self._root / scan.path, *scan.slices)):
                if not (said or scan.contrast):
                    self._seen.add(scan)
                named = _as(scan, said or scan.contrast or self._recognise(scan.read(self._root)))
                self._scans = [named, *(one for one in self._scans if one != scan)]
                self._said[named] = said
                self._corrected |= {scan.contrast} - {named.contrast}
                return True
        return False

    def _name_the_rest(self, taken: set[str | None], source: str | None) -> None:
        """The classifier only fills in contrasts that nothing declares."""
        declared = taken | {scan.contrast for scan in self._scans}
        unnamed = [scan for scan in self._scans if not scan.contrast]
        self._keep(lambda scan: bool(scan.contrast), "nothing says which contrast it is")
        for scan in () if declared >= ({source} if source else set(CONTRASTS)) else unnamed:
            try:
                contrast = self._recognise(scan.read(self._root))
            except InputError as error:
                self._passed_over[scan] = str(error).removeprefix(f"{self._root / scan.path}: ").partition(";")[0]
                continue
            self._passed_over[scan] = f"it looks like {display(contrast)}, which another scan declares"
            if contrast not in declared:
                self._scans.append(_as(scan, contrast))
                self._seen.add(scan)

    def _keep(self, is_wanted: Callable[[Entry], bool], reason: str) -> None:
        self._passed_over |= {scan: reason for scan in self._scans if not is_wanted(scan)}
        self._scans = list(filter(is_wanted, self._scans))

    def _default_target(self, present: set[str | None], source: str | None) -> str:
        has = sorted((one for one in CONTRASTS if one in (source, *present)), key=lambda one: one != source)
        if not self._scans:
            raise self._nothing_usable(display(source) if source else "T1, T1c, T2 or FLAIR")
        if set(UNENHANCED) <= set(has) or (target := self._network.default_target(has)) is None:
            raise InputError(f"{self._root}: has a T1, a T2 and a FLAIR already; say what to make with --to")
        return target

    def _choose(self, grids: Grids, source: str | None, target: str) -> list[Entry]:
        session = replace(self._session, scans=self._scans, unread=[])
        if not (choices := Chooser(grids, session, self._network.tasks).choices(target)):
            raise self._nothing_usable(f"scan from which the model makes {display(target)}")
        chosen = sorted((choices[0].scan, *choices[0].others), key=lambda scan: scan.contrast != source)
        if source and chosen[0].contrast != source:
            raise self._nothing_usable(display(source))
        for used in chosen:
            if len(twins := [scan for scan in self._scans if scan.contrast == used.contrast]) > 1:
                raise InputError(
                    f"{self._root}: {' and '.join(map(_called, twins))} are each a {display(str(used.contrast))}; "
                    f"pick one, as with --with {used.contrast}={self._root / twins[0].path}"
                )
        left_out = dict(choices[0].left_out)
        self._passed_over |= {scan: left_out[scan.path.as_posix()] for scan in self._scans if scan not in chosen}
        return chosen

    def _nothing_usable(self, wanted: str) -> InputError:
        reasons = "; ".join(sorted(set(self._passed_over.values())))
        return InputError(
            f"{self._root}: holds no usable {wanted}{f' (passed over: {reasons})' if reasons else ''}; "
            "give the folder of an exam that has one, or say what a scan is with --with CONTRAST=SCAN"
        )

    def _source(self, scan: Entry, mask: ScanLike | None) -> Named:
        given = scan.read(self._root, mask)
        return self._said.get(scan), replace(given, named=None) if scan in self._seen else given

    def _notes(self, chosen: list[Entry], masks: list[ScanLike | None]) -> Iterator[str]:
        for scan, mask in zip(chosen, masks, strict=True):
            how = ", by the look of its image" * (scan in self._seen)
            masked = f", with {mask.name}" if isinstance(mask, Path) else ""
            grid = "; the result lies on its grid" * (scan == chosen[0])
            yield f"used {_called(scan)} as the {display(str(scan.contrast))}{how}{masked}{grid}"
        for scan, reason in sorted(self._passed_over.items(), key=lambda pair: pair[0].path):
            if scan not in chosen and not any(
                self._root / scan.path == mask for mask in masks if isinstance(mask, Path)
            ):
                yield f"passed over {_called(scan)}: {reason}"


def _entries(catalogue: Catalogue) -> list[Entry]:
    return [*(scan for session in catalogue.sessions for scan in session.scans), *dict(catalogue.unused)]


def _as(scan: Entry, contrast: str) -> Entry:
    return replace(scan, declared=replace(scan.declared, contrast=contrast))


def _called(scan: Entry) -> str:
    """Without the series' description, in which an operator may have typed anything."""
    number = scan.declared.series_number
    return scan.path.as_posix() + (f" (series {number})" if scan.slices and number and number.isdigit() else "")
