"""What a scan declares itself to be, from its name, its folder, its sidecars and its DICOM tags."""

import os
from dataclasses import dataclass
from pathlib import Path

from ptrt.runtime.formats import names, tags
from ptrt.runtime.formats.sidecars import Sidecars
from ptrt.runtime.formats.words import STIR, Words, read_words

_SILENT = Words("")


@dataclass(frozen=True)
class Declaration:
    contrast: str | None = None
    enhanced: bool = False
    """A contrast agent was given. That may be known where the contrast is not."""
    other: str | None = None
    """What it is, if it is an image that ptrt cannot use, and what says so."""
    labels: bool = False
    synthetic: bool = False
    derived: bool = False
    series_number: str | None = None
    is_channel: bool = False
    """An nnU-Net dataset lists it as a channel of its case."""


def folder_words(name: str) -> Words:
    """Silent unless the whole name describes a scan, as `t1ce` and `5_t1_mprage` do, and `study_t1` does not."""
    words = read_words(name)
    is_whole = not (words.before or words.after) or (words.from_scanner and (words.before or "0").isdigit())
    return words if is_whole else _SILENT


def declared(path: Path | None, dicom: tags.Tags | None = None, sidecars: Sidecars | None = None) -> Declaration:
    """`path` is an image file, or with `dicom` the file or folder of the series that has those tags.

    Each fact is taken from the most deliberate source that states it: the name, the tags, and then the folder.
    """
    name = folder = _SILENT
    fields, stem, channel = dicom or {}, "", None
    if path is not None:
        path = Path(os.path.abspath(path))  # noqa: PTH100 (a link's own name counts, not its target's)
        stem = names.scan_stem(path)
        name, folder = names.name_words(stem), folder_words(path.parent.name)
        if dicom is None:
            sidecars = sidecars or Sidecars()
            fields = sidecars.tags(path)
            if not name.contrast and (channel := sidecars.channel(path)) is not None:
                name = read_words(channel, has_subject=False)
    description = tags.described(fields)
    speakers = {"name": name, "series description": description, "folder": folder}
    speaker, words = next(((by, w) for by, w in speakers.items() if w.contrast or w.other or w.labels), ("", _SILENT))
    contrast, other = _with_timing(words.contrast, fields)
    if by_type := tags.other_by_type(fields):
        other = f"{by_type}, by its image type"
    elif words.other:
        other = f"{words.other}, by its {speaker}"
    elif description.other:
        other = f"{description.other}, by its series description"
    statements = (name.enhanced, description.enhanced, tags.agent_was_given(fields), folder.enhanced)
    enhanced = next((said for said in statements if said is not None), False)
    return Declaration(
        contrast=None if other or words.labels else names.with_agent(contrast, enhanced),
        enhanced=enhanced,
        other=other,
        labels=words.labels,
        synthetic=names.says_synthetic(stem) or tags.says_synthetic(fields),
        derived=tags.says_derived(fields),
        series_number=str(fields["SeriesNumber"]) if "SeriesNumber" in fields else None,
        is_channel=channel is not None,
    )


def _with_timing(named: str | None, fields: tags.Tags) -> tuple[str | None, str | None]:
    """Protocols call a FLAIR, a T2* and a dual echo's first image "T2", and an inversion-recovery T1 "FLAIR"."""
    contrast, other = tags.by_timing(fields)
    if other and (named in (None, "t2") or (named, other) == ("flair", STIR)):
        return None, f"{other}, by its TR, TE and TI"
    if named is None or (named, contrast) in (("t2", "flair"), ("flair", "t1")):
        return contrast, None
    return named, None
