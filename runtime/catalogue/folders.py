"""Folders that stand for a contrast or a series, and not for a subject: `t1/A.nii` and `A/5-t1_se/NIFTI/x.nii`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.catalogue.patients import STAGES
from ptrt.runtime.core.tasks import without_agent
from ptrt.runtime.formats.declarations import folder_words
from ptrt.runtime.formats.names import with_agent
from ptrt.runtime.formats.words import Words, read_words

_WRAPPERS = STAGES | {"resources", "files"}
_ACQUIRED = re.compile(r"(\d{4}-\d\d-\d\d)_\d\d_\d\d_\d\d(?:\.\d)?")  # ADNI's, above a folder with the image's ID


class SeriesFolder(NamedTuple):
    path: Path
    words: Words
    is_alone: bool
    """It holds one scan, and its name is more than a contrast, so the scan's own name need say nothing."""

    def owners(self, entry: Entry) -> list[str]:
        """The folders from it down to the scan that may be a subject's or a visit's."""
        parts: list[str] = []
        for part in entry.path.parent.relative_to(self.path).parts:
            if acquired := _ACQUIRED.fullmatch(part):
                return [*parts, acquired[1]]
            parts += [part] * (part.lower() not in _WRAPPERS)
        return parts

    def named(self, entry: Entry) -> Entry:
        """With the folder's contrast, if it declares none."""
        said = entry.declared
        if said.contrast or said.is_channel or self.words.contrast not in said.possible:
            return entry
        enhanced = said.enhanced or (said.agent is None and bool(self.words.enhanced))
        contrast = with_agent(self.words.contrast, enhanced)
        return replace(entry, declared=replace(said, contrast=contrast, enhanced=enhanced))


def series_folders(entries: Sequence[Entry]) -> dict[Path, SeriesFolder]:
    """By the folder that a scan lies in, the nearest one at or above it that describes the scan."""
    counts: Counter[Path] = Counter()
    contrasts: dict[Path, set[str | None]] = defaultdict(set)
    for entry in entries:
        for folder in entry.path.parents:
            counts[folder] += 1
            contrasts[folder].add(without_agent(entry.contrast) if entry.contrast else None)
    named = {folder: words for folder in counts if (words := read_words(folder.name)).contrast and not words.other}
    siblings: dict[tuple[Path, str], set[str | None]] = defaultdict(set)
    for folder, words in named.items():
        siblings[folder.parent, words.before].add(words.contrast)
    found = {}
    for folder, words in named.items():
        # In T1/flair.nii.gz it is a time point. A_T1 is a series only beside A_T2, or in A.
        agrees = contrasts[folder] in ({words.contrast}, {None})
        if folder_words(folder.name).contrast:
            is_series = agrees or words.from_scanner
        else:
            is_owned = bool(folder.parent.name) and words.before.startswith(folder.parent.name) and counts[folder] == 1
            is_series = agrees and not words.after and (is_owned or len(siblings[folder.parent, words.before]) > 1)
        if is_series:
            found[folder] = SeriesFolder(
                folder, words, counts[folder] == 1 and bool(words.from_scanner or words.before)
            )
    nearest = ((folder, next((one for one in (folder, *folder.parents) if one in found), None)) for folder in counts)
    return {folder: found[above] for folder, above in nearest if above is not None}
