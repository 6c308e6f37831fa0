"""Words before the contrast that belong to a series and not to its subject: `A_301`, `Brain`, `P01_post`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.catalogue.listing import Entry, grouped
from ptrt.runtime.core.tasks import ENHANCED, without_agent
from ptrt.runtime.formats.names import with_agent

MOST_REPEATS = 3  # of one contrast in an exam; more scans than that are a cohort's

_GAP = r"(?:^|[-_. ]+)"
_DATE = r"(?<!\d)(?:19|20)\d\d-?[01]\d-?[0-3]\d"
_WORDS = rf"(?:{_GAP}(?:brain|head|neuro|cerebral|cranial|kopf|schaedel|crane|mri?|pre|post)){{0,4}}$"
_ENDING_WORDS = re.compile(_WORDS, re.IGNORECASE)
_ENDING_NUMBER = re.compile(rf"{_GAP}(\d{{1,4}}){_WORDS}", re.IGNORECASE)
_ENDING_TIME = re.compile(rf"({_DATE})[-_T ]?[0-2]\d[-_.]?[0-5]\d(?:[-_.]?[0-5]\d)?{_WORDS}", re.IGNORECASE)


class Parsed(NamedTuple):
    entry: Entry
    folder: Path
    subject: str
    tail: tuple[str, ...] = ()
    """Words that may name a subject, or only a series."""
    from_scanner: bool = False
    is_fixed: bool = False
    """A standard says what its name means."""


def without_words(subject: str) -> str:
    return _ENDING_WORDS.sub("", subject)


def without_number(subject: str) -> str:
    return _ENDING_NUMBER.sub("", subject)


def pre_or_post(subject: str) -> str | None:
    words = re.findall("pre|post", subject[len(without_words(subject)) :].lower())
    return words[-1] if words else None


def rejoined(parsed: list[Parsed], root_name: str) -> list[Parsed]:
    """With one subject for the scans that are one exam's beyond doubt."""

    def by_number(group: list[Parsed], subject: str) -> list[Parsed]:
        numbers = [int(match[1]) for one in group if (match := _ENDING_NUMBER.search(one.subject))]
        # Philips counts series in hundreds.
        in_hundreds = len({number // 100 for number in numbers if number > 100 and 0 < number % 100 < 10}) == len(group)
        folder = group[0].folder
        has_owner = not subject or subject in (folder.parts or (root_name,)) or bool(re.search(_DATE, subject))
        signs = in_hundreds + has_owner + any(one.from_scanner for one in group)
        return _as_series(group, subject) if signs > 1 else group

    parsed = _regrouped(parsed, without_words, _by_words)
    parsed = _regrouped(parsed, without_number, by_number)
    return _regrouped(parsed, lambda subject: _ENDING_TIME.sub(r"\1", subject), _as_series)


def _regrouped(
    parsed: list[Parsed], shorten: Callable[[str], str], join: Callable[[list[Parsed], str], list[Parsed]]
) -> list[Parsed]:
    found = [one for one in parsed if one.is_fixed or not one.entry.contrast]
    free = (one for one in parsed if one.entry.contrast and not one.is_fixed)
    for (_, subject), group in grouped(free, lambda one: (one.folder, shorten(one.subject))).items():
        found += join(group, subject) if len({one.subject for one in group}) > 1 else group
    return found


def _as_series(group: list[Parsed], subject: str) -> list[Parsed]:
    """A number or a time that two contrasts share is a subject's or a visit's."""
    counts = Counter(one.entry.contrast for one in group)
    is_own = len({one.subject for one in group}) == len({(one.subject, one.entry.contrast) for one in group})
    if is_own and len(counts) > 1 and max(counts.values()) <= MOST_REPEATS:
        return [one._replace(subject=subject, tail=()) for one in group]
    return group


def _by_words(group: list[Parsed], subject: str) -> list[Parsed]:
    """`pre` and `post` tell of an agent if they mark a T1 and the rest fits one exam. Else they are visits."""
    marked = [one for one in group if pre_or_post(one.subject)]
    joined = [_with_agent(one, pre_or_post(one.subject) == "post") if one in marked else one for one in group]
    if _repeat_a_contrast(joined):
        return [_with_agent(one, False) if one in marked else one for one in group]
    t1s = [one for one in marked if without_agent(str(one.entry.contrast)) == "t1"]
    if marked and not (t1s and (len(marked) < len(group) or any(one.entry.contrast == ENHANCED for one in t1s))):
        return group
    return [one._replace(subject=subject) for one in joined]


def _repeat_a_contrast(group: Sequence[Parsed]) -> bool:
    pairs = {(one.subject, one.entry.contrast) for one in group}
    return len(pairs) > len({contrast for _, contrast in pairs})


def _with_agent(one: Parsed, unless_stated: bool) -> Parsed:
    said = one.entry.declared
    enhanced = unless_stated if said.agent is None else said.agent
    contrast = with_agent(without_agent(str(said.contrast)), enhanced)
    return one._replace(entry=replace(one.entry, declared=replace(said, contrast=contrast, enhanced=enhanced)))
