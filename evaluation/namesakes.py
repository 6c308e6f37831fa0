"""Subjects of one name, such as two sites' `001` or two visits of one patient, which only their folders tell apart."""

from collections.abc import Sequence
from dataclasses import replace

from ptrt.evaluation.naming import Entry
from ptrt.runtime.formats.names import LABELS

Folders = tuple[str, ...]


def told_apart(reals: Sequence[Entry], synthetic: Sequence[Entry]) -> dict[Entry, Entry]:
    """Of the entries of one name, those that have to take their folders into their subject.

    A subject's scans may lie in several folders. They are several subjects if a contrast is in two of them, or if a
    synthetic scan lies in the likeness of one, as those of `ptrt batch` do.
    """
    scans = [real for real in reals if real.kind not in (None, LABELS)] or reals
    homes = {scan.folders for scan in scans}
    repeats = _repeat_a_contrast([(scan.folders, scan.kind) for scan in scans])
    if len(homes) < 2 or not (repeats or any(entry.folders in homes - {()} for entry in synthetic)):
        return {}
    placed = {
        entry: home or (".",) for entry in (*reals, *synthetic) if (home := _home(entry.folders, homes)) is not None
    }
    return {entry: replace(entry, subject=(*home, *entry.subject)) for entry, home in placed.items()}


def several_subjects(reals: Sequence[Entry]) -> set[Folders]:
    """Of real scans that one synthetic scan could belong to, the subjects, if a contrast shows them to be several."""
    claims = [(real.subject, real.kind) for real in reals if real.kind != LABELS]
    return {subject for subject, _ in claims} if _repeat_a_contrast(claims) else set()


def _repeat_a_contrast(claims: list[tuple[Folders, str | None]]) -> bool:
    return len(set(claims)) > len({kind for _, kind in claims})


def _home(folders: Folders, homes: set[Folders]) -> Folders | None:
    """The one that these folders repeat, perhaps with more levels or fewer."""
    if folders in homes:
        return folders
    like = [home for home in homes if home and folders and (_holds(folders, home) or _holds(home, folders))]
    return like[0] if len(like) == 1 else None


def _holds(longer: Folders, shorter: Folders) -> bool:
    left = iter(longer)
    return all(folder in left for folder in shorter)
