"""Which scans belong to one session, by their names and folders or by their DICOM study."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.catalogue.patients import VISIT
from ptrt.runtime.core.tasks import without_agent
from ptrt.runtime.formats.declarations import folder_words
from ptrt.runtime.formats.names import BIDS_NAME, entities, last_word, name_words, scan_stem
from ptrt.runtime.formats.sidecars import NNUNET_FOLDER, NNUNET_NAME

MOST_REPEATS = 3  # of one contrast in an exam; more scans than that are a cohort's

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class Place(NamedTuple):
    folder: Path
    name: str
    """Empty where the folder alone says whose scans they are."""


class _Parsed(NamedTuple):
    entry: Entry
    folder: Path
    subject: str
    tail: tuple[str, ...] = ()
    """Words that may name a subject, or only a series."""
    from_scanner: bool = False


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def bids_session(stem: str) -> str:
    """The scans that stand in for each other: those of one visit, in one space."""
    return "_".join(f"{key}-{value}" for key, value in entities(stem).items() if key in ("sub", "ses", "space"))


def nnunet_place(entry: Entry) -> Place | None:
    """A channel's or a label map's, if it lies in one of nnU-Net's folders or its dataset names the channel."""
    folder, channel = entry.path.parent, NNUNET_NAME.fullmatch(entry.stem)
    split = NNUNET_FOLDER.fullmatch(folder.name)
    if split and split[1] == "labels":
        return Place(folder.with_name(f"images{split[2]}"), entry.stem)
    return Place(folder, channel["case"]) if channel and (split or entry.declared.is_channel) else None


def by_study(entries: Sequence[Entry]) -> list[tuple[Place, Entry]]:
    """A study is named after its folder, or after its first series if it shares the folder. No tag enters a name."""
    studies = grouped(entries, lambda entry: entry.study).values()
    folders = [Path(os.path.commonpath([entry.path.parent for entry in study])) for study in studies]
    firsts = [study[0].path.relative_to(folder) for study, folder in zip(studies, folders, strict=True)]
    starts = [Place(folder, scan_stem(Path(first.parts[0]))) for folder, first in zip(folders, firsts, strict=True)]
    sharing, namesakes, placed = Counter(folders), Counter(starts), []
    for study, first, start in zip(studies, firsts, starts, strict=True):
        alone = sharing[start.folder] == 1 and (len(study) > 1 or name_words(start.name).contrast)
        # In t1/A and t1/B only the whole path tells two studies apart.
        name = "" if alone else start.name if namesakes[start] == 1 else "_".join(first.parts)
        placed += [(Place(start.folder, name), entry) for entry in study]
    return placed


def by_name(entries: Sequence[Entry], is_owned: bool) -> list[tuple[Place, Entry]]:
    """`is_owned` says that the top folder is a subject's."""
    parsed = [one for files in grouped(entries, lambda entry: entry.path.parent).values() for one in _parse(files)]
    placed = []
    for (folder, subject), group in grouped(_without_series_numbers(parsed), lambda one: one[1:3]).items():
        is_one = _is_one_exam(group, bool(subject or folder.parts or is_owned))
        for one in group:
            own = () if is_one else [word for word in one.tail if re.search(r"\d", word)] or one.tail
            placed.append((Place(folder, "_".join(filter(None, (subject, *own)))), one.entry))
    return placed


def _parse(entries: list[Entry]) -> Iterable[_Parsed]:
    """The scans of one folder."""
    folder = entries[0].path.parent
    # In t1/A.nii.gz and t2/A.nii.gz the folder gives the contrast. In T1/flair.nii.gz it is a time point.
    of_folder = folder_words(folder.name)
    contrasts = {without_agent(entry.contrast) for entry in entries if entry.contrast}
    is_series = bool(of_folder.contrast) and (contrasts <= {of_folder.contrast} or of_folder.from_scanner)
    home = folder.parent if is_series else folder
    endings = [last_word(entry.stem) for entry in entries]
    visits = {subject for subject, word in endings if word.lower() in ("t1", "t2") and re.search("(?i)t[12]$", subject)}
    for entry, (subject, word) in zip(entries, endings, strict=True):
        words = name_words(entry.stem)
        if is_series and of_folder.from_scanner and len(entries) == 1 and not words.contrast:
            words = of_folder
        if place := nnunet_place(entry):
            yield _Parsed(entry, *place)
        elif BIDS_NAME.fullmatch(entry.stem):
            yield _Parsed(entry, home, bids_session(entry.stem))
        elif subject in visits and word.lower() == "flair":  # P_T1_flair beside P_T1_t2
            yield _Parsed(replace(entry, declared=replace(entry.declared, contrast="flair")), home, subject)
        elif subject in visits:
            yield _Parsed(entry, home, subject)
        else:
            number, tail = entry.declared.series_number, "_".join(words.after)
            before, last = last_word(words.before)
            before = before if number and last.lstrip("0") == number and before.strip("0123456789") else words.before
            visit = [match[0].strip("_") for match in VISIT.finditer(tail)]
            rest = tuple(filter(None, VISIT.sub("", tail).split("_")))
            yield _Parsed(entry, home, "_".join(filter(None, (before, *visit))), rest, words.from_scanner)


def _without_series_numbers(parsed: list[_Parsed]) -> Iterable[_Parsed]:
    """In 5_t1_mprage and 7_t2_tse the numbers are the series'. A number that is used twice is a subject's."""
    for (_, is_number), group in grouped(parsed, lambda one: (one.folder, one.subject.isdigit())).items():
        is_scanner_s = any(one.from_scanner for one in group) or all(
            one.entry.declared.series_number == one.subject.lstrip("0") for one in group
        )
        if is_number and is_scanner_s and len({one.subject for one in group}) == len(group):
            group = [one._replace(subject="", tail=(one.subject, *one.tail), from_scanner=True) for one in group]
        yield from group


def _is_one_exam(group: list[_Parsed], has_owner: bool) -> bool:
    """Whether the tails tell series apart, as in A_t1_5 and A_t2_7, and not subjects, as in t1_A, t2_A and t1_B."""
    counts = Counter(one.entry.contrast for one in group)
    repeats = max(counts.values())
    by_ending = grouped((one for one in group if one.tail), lambda one: one.tail[-1])
    shared = any(len({one.entry.contrast for one in same}) > 1 for same in by_ending.values())
    if shared and (repeats > 1 or not has_owner):
        return False
    if any(not one.tail for one in group):
        return True
    is_scanner_s = any(one.from_scanner for one in group)
    if len(group) == 1:
        return is_scanner_s and has_owner
    return len(counts) > 1 and (repeats <= MOST_REPEATS if is_scanner_s else repeats == 1 and has_owner)
