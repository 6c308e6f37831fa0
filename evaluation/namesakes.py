"""Subjects of one name, such as two sites' `001` or two visits of one patient, which only their folders tell apart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ptrt.evaluation.naming import Entry
from ptrt.runtime.catalogue.listing import grouped
from ptrt.runtime.formats.names import LABELS

Folders = tuple[str, ...]


class Homes:
    """The folders of the real scans, and which contrasts each holds across the cohort."""

    def __init__(self, reals: Iterable[Entry]) -> None:
        self._kinds: dict[Folders, set[str | None]] = defaultdict(set)
        for real in _scans(reals):
            self._kinds[real.folders].add(real.kind)

    def told_apart(self, reals: Sequence[Entry], synthetic: Sequence[Entry]) -> dict[Entry, Entry]:
        """Of the entries of one name, those that have to take their folder into their subject.

        One subject's scans may lie in several folders, such as one for each contrast. They are several subjects if a
        contrast is in two of those, or if it is for other names and the synthetic scans repeat the folders.
        """
        scans = _scans(reals) or reals
        homes = {scan.folders for scan in scans}
        placed = {entry: home for entry in (*reals, *synthetic) if (home := _home(entry, homes)) is not None}
        own = _repeat_a_contrast((scan.folders, scan.kind) for scan in scans)
        others = _repeat_a_contrast((home, kind) for home in homes for kind in self._kinds[home])
        if not (own or (others and any(entry in placed for entry in synthetic))):
            return {}
        return {one: replace(one, subject=("/".join(home) or ".", *one.subject)) for one, home in placed.items()}


def several_subjects(reals: Sequence[Entry]) -> set[Folders]:
    """Of real scans that one file could belong to, the subjects, if a contrast shows them to be several."""
    claims = [(real.subject, real.kind) for real in _scans(reals)]
    return {subject for subject, _ in claims} if _repeat_a_contrast(claims) else set()


def _scans(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.kind not in (None, LABELS)]


def _repeat_a_contrast(claims: Iterable[tuple[Folders, str | None]]) -> bool:
    distinct = set(claims)
    return len(distinct) > len({kind for _, kind in distinct})


def _home(entry: Entry, homes: set[Folders]) -> Folders | None:
    """The one that its folders repeat, perhaps with more levels or fewer. Labels may lie in a folder beside it."""
    if (folders := entry.folders) in homes:
        return folders
    like = [home for home in homes if home and folders and (_holds(folders, home) or _holds(home, folders))]
    if not like and entry.kind == LABELS:
        by_shared = grouped(homes, lambda home: max(n for n in range(len(home) + 1) if home[:n] == folders[:n]))
        like = by_shared[max(by_shared)]
    return like[0] if len(like) == 1 else None


def _holds(longer: Folders, shorter: Folders) -> bool:
    left = iter(longer)
    return all(folder in left for folder in shorter)
