"""The catalogue of a folder: its patients' sessions, their scans, and every image that is not one of those."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ptrt.runtime.catalogue.grouping import Place, bids_session, by_name, by_study, joined, nnunet_place
from ptrt.runtime.catalogue.ignoring import IGNORE_LIST, IgnoreList
from ptrt.runtime.catalogue.listing import Entry, grouped, list_entries
from ptrt.runtime.catalogue.patients import patient_of
from ptrt.runtime.core.tasks import display
from ptrt.runtime.formats.names import BIDS_NAME, LABELS, last_word, name_words, parse_name
from ptrt.runtime.formats.sidecars import NNUNET_NAME

BIDS_SUFFIXES = {"t1": "T1w", "t1c": "T1w", "t2": "T2w", "flair": "FLAIR"}
IGNORED = f"listed in {IGNORE_LIST}"
_MASK = "a mask or label map"
NOT_NAMED = "nothing says which contrast it is, and its subject's other scans are named"


@dataclass
class Session:
    """One patient's scans of one visit."""

    folder: Path
    """From the catalogue's folder."""
    name: str
    """Empty where the folder alone says whose they are."""
    patient: str
    scans: list[Entry] = field(default_factory=list)
    """Each has a contrast, unless it is the only one. A contrast may have been acquired more than once."""
    unread: list[tuple[Entry, str]] = field(default_factory=list)
    """Images that are, or may be, one of its contrasts, each with the reason that it cannot be used."""

    def __str__(self) -> str:
        return (self.folder if self.folder.name == self.name else self.folder / self.name).as_posix()


@dataclass(frozen=True)
class Catalogue:
    root: Path
    is_bids: bool
    sessions: list[Session]
    labels: list[tuple[Place, Entry]]
    """Label maps of lesions."""
    unused: list[tuple[Entry, str]]
    """Every image that is no session's scan, with the reason."""


def read_catalogue(root: Path, outside: Sequence[Path] = (), *, is_owned: bool = False) -> Catalogue:
    """`outside` are folders to pass over, such as those of results, and may hold a list of scans to ignore.

    `is_owned` says that `root` is a subject's.
    """
    is_bids = any(root.glob("sub-*/anat")) or any(root.glob("sub-*/ses-*/anat"))
    skipped, places = {"derivatives", *["sourcedata"] * is_bids}, {folder.resolve() for folder in outside}
    entries = list_entries(root, lambda folder: folder.name in skipped or folder.resolve() in places)
    reasons = {entry: _why_no_scan(entry, is_bids) for entry in entries}
    reasons |= dict.fromkeys(_bare_channels(entries), "an nnU-Net channel whose contrast no dataset.json gives")
    ignored = IgnoreList([root, *outside])
    reasons |= {entry: IGNORED for entry in entries if reasons[entry] in (None, _MASK) and entry in ignored}
    candidates = [entry for entry in entries if not reasons[entry]]
    if is_bids:
        sessions = _bids_sessions(candidates)
    else:
        files, series = ([entry for entry in candidates if bool(entry.slices) is kind] for kind in (False, True))
        name = root.absolute().name
        sessions = _sessions(joined(by_name(files, name, is_owned), by_study(series), name))
    unused = [(entry, reason) for entry, reason in reasons.items() if reason]
    unused += [pair for session in sessions for pair in session.unread]
    labels = [(place, entry) for entry in entries if reasons[entry] != IGNORED and (place := _labelled(entry))]
    sessions = [session for session in sessions if session.scans or any(one.contrast for one, _ in session.unread)]
    return Catalogue(root, is_bids, sessions, labels, sorted(unused, key=lambda pair: pair[0].path))


def _why_no_scan(entry: Entry, is_bids: bool) -> str | None:
    said = entry.declared
    if said.synthetic:
        return "synthetic"
    if said.labels or _labelled(entry):
        return _MASK
    if is_bids and not (entry.path.parent.name == "anat" and entry.path.parts[0].startswith("sub-")):
        return "not in a subject's anat folder"
    if is_bids and BIDS_NAME.fullmatch(entry.stem) and not _is_bids_scan(entry):
        return said.other or (None if entry.contrast else "not T1w, T2w or FLAIR")
    return said.other


def _labelled(entry: Entry) -> Place | None:
    if entry.path.parent.name.startswith("labels") and (place := nnunet_place(entry)):
        return place
    if entry.declared.labels and (name := parse_name(entry.path)).kind == LABELS:
        return Place(entry.path.parent, name.subject)
    return None


def _bare_channels(entries: Sequence[Entry]) -> list[Entry]:
    """case_1_0000 and case_1_0001 are one subject's, so neither may be filled in as if it were alone."""
    matches = [(entry, match) for entry in entries if (match := NNUNET_NAME.fullmatch(entry.stem))]
    return [
        entry
        for (_, case), group in grouped(matches, lambda pair: (pair[0].path.parent, pair[1]["case"])).items()
        if len(group) > 1 and group[0][1]["channel"] == "0000" and (case[-1].isdigit() or nnunet_place(group[0][0]))
        for entry, _ in group
        if not (entry.contrast or entry.declared.other or entry.declared.synthetic)
    ]


def _is_bids_scan(entry: Entry) -> bool:
    return bool(BIDS_NAME.fullmatch(entry.stem)) and last_word(entry.stem)[1] in BIDS_SUFFIXES.values()


def _bids_sessions(entries: Sequence[Entry]) -> list[Session]:
    sessions: list[Session] = []
    for folder, own in grouped(entries, lambda entry: entry.path.parent).items():
        well_named, misnamed = ([entry for entry in own if _is_bids_scan(entry) is kind] for kind in (True, False))
        groups = grouped(well_named, lambda entry: bids_session(entry.stem)) or {"": []}
        found = [_session(Place(folder, name), group) for name, group in groups.items()]
        found[0].unread += [(entry, entry.unreadable or "not a BIDS name") for entry in misnamed]
        sessions += found
    return sessions


def _sessions(placed: Sequence[tuple[Place, Entry]]) -> list[Session]:
    named = grouped((pair for pair in placed if pair[1].contrast), lambda pair: pair[0])
    sessions = {place: _session(place, [entry for _, entry in pairs]) for place, pairs in named.items()}
    lone = []
    for place, entry in placed:
        if entry.contrast:
            continue
        # A_other beside A_t1, or A/other beside A/t1, is not a subject of its own.
        names = [place.name, *(place.name[: gap.start()] for gap in re.finditer(r"(?<=.)[-_. ]", place.name))]
        places = [Place(place.folder, name) for name in names + [""] * bool(place.folder.parts)]
        if owner := next((sessions[known] for known in places if known in sessions), None):
            owner.unread.append((entry, entry.unreadable or NOT_NAMED))
        else:
            lone.append(_session(nnunet_place(entry) or Place(entry.path.parent, entry.stem), [entry]))
    found = sorted([*sessions.values(), *lone], key=lambda session: (session.folder, session.name))
    # Anonymisers give everyone one ID such as "anonymous", and a real one has a digit.
    first_names: dict[str, str] = {}
    for session in found:
        for identifier in {entry.patient for entry in session.scans if entry.patient}:
            if re.search(r"[1-9]", identifier):
                session.patient = first_names.setdefault(identifier, session.patient)
    return found


def _session(place: Place, entries: Sequence[Entry]) -> Session:
    session = Session(*place, patient_of(*place))
    entries = [replace(one, names_subject=_names(one, place)) for one in entries]
    has_brain = not all(entry.declared.off_brain for entry in entries)
    for entry in entries:
        if entry.declared.off_brain and has_brain:
            nothing = replace(entry.declared, contrast=None, possible=())
            session.unread.append((replace(entry, declared=nothing), "it is of another part of the body"))
        elif entry.unreadable:
            session.unread.append((entry, entry.unreadable))
        else:
            session.scans.append(entry)
    lesser: dict[Entry, str] = {}
    for contrast, twins in grouped(session.scans, lambda entry: entry.contrast).items():
        if contrast and len(twins) > 1:
            lesser |= _lesser(twins, display(contrast))
    session.scans = [entry for entry in session.scans if entry not in lesser]
    session.unread += lesser.items()
    return session


def _names(entry: Entry, place: Place) -> bool:
    return last_word(entry.stem)[0] == place.name or bool(BIDS_NAME.fullmatch(entry.stem))


def _lesser(twins: list[Entry], contrast: str) -> dict[Entry, str]:
    """The scans of one contrast that give way to another, each with the reason."""
    lesser: dict[Entry, str] = {}

    def drop(is_lesser: Callable[[Entry], bool], reason: str) -> None:
        left = [entry for entry in twins if entry not in lesser]
        if len(dropped := list(filter(is_lesser, left))) < len(left):
            lesser.update(dict.fromkeys(dropped, reason))

    drop(lambda entry: not is_plain(entry), f"its subject has a {contrast} with a plainer name")
    drop(
        lambda entry: entry.declared.derived and not is_plain(entry),
        f"derived, and its subject has an original {contrast}",
    )
    fullest = max((entry for entry in twins if entry not in lesser), key=lambda entry: entry.room)
    drop(lambda entry: entry.is_slab_beside([fullest]), f"a slab, and its subject has a fuller {contrast}")
    drop(lambda entry: entry.declared.uncorrected, f"its subject has a {contrast} that is corrected for distortion")
    return lesser


def is_plain(entry: Entry) -> bool:
    """Whether the last word of its name, alone, describes it, as in BraTS and BIDS."""
    subject, word = last_word(entry.stem)
    words = name_words(entry.stem)
    is_last = bool(words.contrast) and words.before == subject and not words.after and bool(word)
    return is_last and entry.names_subject and not entry.slices
