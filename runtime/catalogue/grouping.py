"""Which scans belong to one session, by their names and folders or by their DICOM study."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.catalogue.folders import SeriesFolder, series_folders
from ptrt.runtime.catalogue.listing import Entry, grouped
from ptrt.runtime.catalogue.patients import STAGES, VISIT
from ptrt.runtime.catalogue.prefixes import MOST_REPEATS, Parsed, rejoined
from ptrt.runtime.formats.names import BIDS_NAME, entities, last_word, name_words, scan_stem
from ptrt.runtime.formats.sidecars import NNUNET_FOLDER, NNUNET_NAME


class Place(NamedTuple):
    folder: Path
    name: str
    """Empty where the folder alone says whose scans they are."""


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


def joined(
    files: list[tuple[Place, Entry]], series: list[tuple[Place, Entry]], root_name: str
) -> list[tuple[Place, Entry]]:
    """Files named after no one but their folder join the only study in it, if they add contrasts to it."""
    named = grouped((pair for pair in files if pair[1].contrast), lambda pair: pair[0].folder)
    below = grouped(
        ((folder, place, entry) for place, entry in series for folder in (place.folder, *place.folder.parents)),
        lambda triple: triple[0],
    )
    moves = {}
    for folder in named.keys() & below.keys():
        (home, *more), (study, *others) = {place for place, _ in named[folder]}, {one[1] for one in below[folder]}
        between = study.folder.relative_to(folder).parts
        is_alone = not (more or others) and home.name in ("", folder.name or root_name)
        adds = {entry.contrast for _, entry in named[folder]}.isdisjoint(one[2].contrast for one in below[folder])
        if is_alone and adds and all(part.lower() in STAGES for part in between):
            moves[study] = home
    return [*files, *((moves.get(place, place), entry) for place, entry in series)]


def by_name(entries: Sequence[Entry], root_name: str, is_owned: bool) -> list[tuple[Place, Entry]]:
    """`is_owned` says that the top folder is a subject's."""
    above, by_folder = series_folders(entries), grouped(entries, lambda entry: entry.path.parent)
    parsed = [one for folder, files in by_folder.items() for one in _parse(files, above.get(folder))]
    parsed = rejoined(list(_without_series_numbers(parsed)), root_name)
    placed = []
    for (folder, subject), group in grouped(
        sorted(parsed, key=lambda one: one.entry.path), lambda one: one[1:3]
    ).items():
        is_one = _is_one_exam(group, bool(subject or folder.parts or is_owned))
        for one in group:
            own = () if is_one else [word for word in one.tail if re.search(r"\d", word)] or one.tail
            placed.append((Place(folder, "_".join(filter(None, (subject, *own)))), one.entry))
    return placed


def _parse(entries: list[Entry], series: SeriesFolder | None) -> Iterable[Parsed]:
    """The scans of one folder."""
    home = series.path.parent if series else entries[0].path.parent
    endings = [last_word(entry.stem) for entry in entries]
    visits = {subject for subject, word in endings if word.lower() in ("t1", "t2") and re.search("(?i)t[12]$", subject)}
    for entry, (subject, word) in zip(entries, endings, strict=True):
        words = name_words(entry.stem)
        owners = []
        if series:
            entry, owners = series.named(entry), series.owners(entry)
            if series.is_alone and not words.contrast:
                words = series.words
            elif not series.words.before.isdigit():
                owners.insert(0, series.words.before)
        if place := nnunet_place(entry):
            yield Parsed(entry, *place, is_fixed=True)
        elif BIDS_NAME.fullmatch(entry.stem):
            yield Parsed(entry, home, _owned(bids_session(entry.stem), owners), is_fixed=True)
        elif subject in visits and word.lower() == "flair":  # P_T1_flair beside P_T1_t2
            yield Parsed(
                replace(entry, declared=replace(entry.declared, contrast="flair")), home, _owned(subject, owners)
            )
        elif subject in visits:
            yield Parsed(entry, home, _owned(subject, owners))
        else:
            number, tail = entry.declared.series_number, "_".join(words.after)
            before, last = last_word(words.before)
            before = before if number and last.lstrip("0") == number and before.strip("0123456789") else words.before
            visit = [match[0].strip("_") for match in VISIT.finditer(tail)]
            rest = tuple(filter(None, VISIT.sub("", tail).split("_")))
            yield Parsed(
                entry, home, _owned("_".join(filter(None, (before, *visit))), owners), rest, words.from_scanner
            )


def _owned(subject: str, owners: list[str]) -> str:
    """With those of its folders' names that its own name lacks."""
    return "_".join(filter(None, (subject, *(owner for owner in owners if f"_{owner}_" not in f"_{subject}_"))))


def _without_series_numbers(parsed: list[Parsed]) -> Iterable[Parsed]:
    """In 5_t1_mprage and 7_t2_tse the numbers are the series'. A number that is used twice is a subject's."""
    for (_, is_number), group in grouped(parsed, lambda one: (one.folder, one.subject.isdigit())).items():
        is_scanner_s = any(one.from_scanner for one in group) or all(
            one.entry.declared.series_number == one.subject.lstrip("0") for one in group
        )
        if is_number and is_scanner_s and len({one.subject for one in group}) == len(group):
            group = [one._replace(subject="", tail=(one.subject, *one.tail), from_scanner=True) for one in group]
        yield from group


def _is_one_exam(group: list[Parsed], has_owner: bool) -> bool:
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
