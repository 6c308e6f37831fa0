"""Scans that may be a session's although the layout does not say so. What they may be is not made for it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ptrt.runtime.catalogue.grouping import nnunet_place
from ptrt.runtime.catalogue.ignoring import HOW_TO_IGNORE
from ptrt.runtime.catalogue.listing import Entry, grouped
from ptrt.runtime.catalogue.patients import VISIT
from ptrt.runtime.catalogue.prefixes import MOST_REPEATS, pre_or_post, without_number, without_words
from ptrt.runtime.catalogue.sessions import Session
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED
from ptrt.runtime.formats.names import BIDS_NAME, last_word, name_words

MOST_SESSIONS = MOST_REPEATS * len(CONTRASTS)  # that one exam can have been split into
_DRAWN = frozenset({"lesion", "lesions", "tumor", "tumour", "gt", "truth", "consensus", "annotation", "aseg", "ot"})


class Rivals:
    def __init__(self, sessions: Sequence[Session]) -> None:
        self._kin: dict[int, list[Session]] = {id(session): [] for session in sessions}
        for group in _suspect_groups([session for session in sessions if session.scans]):
            for session in group if len(group) <= MOST_SESSIONS else ():
                self._kin[id(session)] += [one for one in group if one is not session and _same_visit(one, session)]

    def of(self, session: Session, target: str) -> str | None:
        """Why the session may have that contrast already, and how to settle it."""
        for scan, _ in session.unread:
            if not scan.contrast and _may_be(scan, target):
                return (
                    f"{scan.path.as_posix()} declares no contrast, and may be one; "
                    f"end its name with its contrast, or list it {HOW_TO_IGNORE}"
                )
        for other in self._kin[id(session)]:
            for scan in other.scans:
                if _contrast(other, scan) == target or (not scan.contrast and _may_be(scan, target)):
                    return (
                        f"{scan.path.as_posix()} may be one, of the same exam as {session.scans[0].path.as_posix()}; "
                        "name one exam's scans as A/A_t1 and A/A_t2, and another's as B/B_t2"
                    )
        return None


def _may_be(scan: Entry, target: str) -> bool:
    said = scan.declared
    return target in said.possible and not said.derived and last_word(scan.stem)[1].lower() not in _DRAWN


def _contrast(session: Session, scan: Entry) -> str | None:
    """What it is if `post` tells of an agent."""
    is_post = scan.contrast == "t1" and scan.declared.agent is None and pre_or_post(session.name) == "post"
    return ENHANCED if is_post else scan.contrast


def _suspect_groups(sessions: list[Session]) -> Iterator[list[Session]]:
    """Sessions that may be pieces of one."""
    series = [one for one in sessions if one.scans[0].study]
    yield from grouped(series, lambda one: one.scans[0].study).values()  # its series declare nothing
    files = [one for one in sessions if not one.scans[0].study and not _is_standard(one.scans[0])]
    yield from _with_their_dicom(files, series)
    yield from filter(_complete_each_other, grouped((one for one in files if one.name), lambda one: one.name).values())
    for folder, own in grouped(files, lambda one: one.folder).items():
        if folder.parts and (_complete_each_other(own) or _look_like_series(own)):
            yield own
        yield from filter(_look_like_series, _sharing_a_number_s_prefix(own))
        yield from filter(_complete_each_other, _extending_a_name(own))
    # A/s1/t1 and A/s2/t2, unless a folder's name in its scans' names shows it to be a subject's.
    for folder, own in grouped((one for one in files if one.folder.parts), lambda one: one.folder.parent).items():
        if folder.parts and _complete_each_other(own):
            yield [one for one in own if not one.name.startswith(one.folder.name)]


def _is_standard(scan: Entry) -> bool:
    return bool(BIDS_NAME.fullmatch(scan.stem) or nnunet_place(scan))


def _with_their_dicom(files: list[Session], series: list[Session]) -> Iterator[list[Session]]:
    """Files in a subject's folder, and the only study in it."""
    below = grouped(((folder, one) for one in series for folder in (one.folder, *one.folder.parents)), lambda p: p[0])
    beside = grouped(files, lambda one: one.folder)
    for one in files:
        is_subject_s = one.name.startswith(one.folder.name) and bool(one.folder.parts)
        for folder in (one.folder, *[one.folder.parent] * (not is_subject_s)):
            if folder.parts and len(below.get(folder, ())) == 1 and len(beside[one.folder]) <= MOST_SESSIONS:
                yield [one, below[folder][0][1]]


def _sharing_a_number_s_prefix(own: list[Session]) -> Iterator[list[Session]]:
    numbered = (one for one in own if without_number(one.name) != one.name)
    yield from grouped(numbered, lambda one: without_number(one.name)).values()


def _extending_a_name(own: list[Session]) -> Iterator[list[Session]]:
    """A and A_hires, or A_pre and A_post."""
    names = {one.name for one in own}

    def shortest(one: Session) -> str:
        starts = ["", *(one.name[: gap.start()] for gap in re.finditer(r"[-_. ]", one.name))]
        return next((start for start in starts if start in names), without_words(one.name))

    yield from grouped(own, shortest).values()


def _complete_each_other(group: list[Session]) -> bool:
    """No contrast is there twice."""
    counts = Counter(kind for one in group for kind in {_contrast(one, scan) for scan in one.scans})
    return counts.pop(None, 0) <= len(CONTRASTS) and max(counts.values(), default=0) <= 1


def _look_like_series(group: list[Session]) -> bool:
    """A scanner's names, with one scan to each."""
    if len(group) > MOST_SESSIONS or any(len(one.scans) > 1 for one in group):
        return False
    scans = [one.scans[0] for one in group]
    repeats = max(Counter(scan.contrast for scan in scans).values())
    return repeats <= MOST_REPEATS and any(name_words(scan.stem).from_scanner for scan in scans)


def _is_counted(session: Session) -> bool:
    """A/scan2 may be a second series, where A/scan2_t1 is of a second visit."""
    return not session.scans[0].contrast and bool(re.fullmatch(r"(?i)scan\d", session.name))


def _same_visit(a: Session, b: Session) -> bool:
    """Unless both name one, and those differ. A bare `pre` or `post` in a file's name is no proof of a visit."""
    first, second = (
        [
            re.sub(r"[-_. ]", "", visit[0]).lower()
            for part in (*one.folder.parts, "" if _is_counted(one) else without_words(one.name))
            for visit in VISIT.finditer(part)
        ]
        for one in (a, b)
    )
    return not (first and second) or first == second
