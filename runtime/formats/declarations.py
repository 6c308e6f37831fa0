"""What a scan declares itself to be, from its name, its folder, its sidecars and its DICOM tags."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.formats import names, tags
from ptrt.runtime.formats.sidecars import Sidecars
from ptrt.runtime.formats.words import STEADY_STATE, STIR, Words, read_words

_SILENT = Words("")
_BRAIN = r"(?i)(?<![a-z])(?:brain|head)(?![a-z])"
_OTHER_PART = (
    r"(?i)(?<![a-z])(?:(?:[ctls]{1,2}|whole)?spine|spinal|cervical|thoracic|lumbar|[hbl]ws|rachis|neck|chest|breast"
    r"|heart|abdomen|liver|pelvis|prostate|knee|shoulder)(?![a-z])"
)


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
    agent: bool | None = None
    """What is said of an agent in words that cannot mean a visit."""
    possible: tuple[str, ...] = CONTRASTS
    """The contrasts that its timing does not rule out."""
    off_brain: bool = False
    """It names another part of the body. Some sites do so for a whole exam, brain and all."""
    uncorrected: bool = False
    """Siemens saves a copy without distortion correction, and marks it `ND`."""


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
        own, above = (_without_format(text, "NumberOfFrames" in fields) for text in (stem, path.parent.name))
        name, folder = names.name_words(own), folder_words(above)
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
    agent = next((said for said in statements if said is not None), None)
    enhanced = name.opens_with_post if agent is None else agent
    title, body_part = tags.labels(fields)
    return Declaration(
        contrast=None if other or words.labels else names.with_agent(contrast, enhanced),
        enhanced=enhanced,
        other=other,
        labels=words.labels,
        synthetic=names.says_synthetic(stem) or tags.says_synthetic(fields),
        derived=tags.says_derived(fields),
        series_number=str(fields["SeriesNumber"]) if "SeriesNumber" in fields else None,
        is_channel=channel is not None,
        agent=agent,
        possible=tags.possible_contrasts(fields),
        off_brain=_is_off_brain(stem, title, body_part),
        uncorrected=any("ND" in re.split(r"[-_ ]", text)[1:] for text in (stem, title)),
    )


def _without_format(name: str, is_multi_frame: bool) -> str:
    """DICOM's multi-frame files are called enhanced too, with or without an agent."""
    if name.lower() in ("enhanced", "enh"):
        return ""
    return re.sub(r"(?i)(?<![a-z])enh(?:anced)?(?![a-z])", "", name) if is_multi_frame else name


def _is_off_brain(*texts: str) -> bool:
    """By the first of them that names a part of the body."""
    for text in texts:
        if (is_brain := re.search(_BRAIN, text)) or re.search(_OTHER_PART, text):
            return not is_brain
    return False


def _with_timing(named: str | None, fields: tags.Tags) -> tuple[str | None, str | None]:
    """Protocols call a FLAIR, a T2* and a dual echo's first image "T2", and an inversion-recovery T1 "FLAIR"."""
    contrast, other = tags.by_timing(fields)
    if named == "t2" and tags.is_steady_state(fields):
        other = STEADY_STATE
    if other and (named in (None, "t2") or (named, other) == ("flair", STIR)):
        return None, f"{other}, by its TR, TE and TI"
    if named is None or (named, contrast) in (("t2", "flair"), ("flair", "t1")):
        return contrast, None
    return named, None
