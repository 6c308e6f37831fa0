"""What a scan's acquisition tags say about it. DICOM and BIDS sidecars share their names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ptrt.runtime.formats import words
from ptrt.runtime.formats.words import Words, read_words

Tags = Mapping[str, Any]
"""By DICOM keyword, with times in milliseconds. A value is text, a number or a list."""

TIMES = ("RepetitionTime", "EchoTime", "InversionTime")
AGENT_NAMES = ("ContrastBolusAgent", "ContrastBolusIngredient")
AGENT_AMOUNTS = ("ContrastBolusVolume", "ContrastBolusTotalDose")
AGENT_GIVEN = "ContrastBolusAgentAdministered"
DESCRIPTIONS = ("SeriesDescription", "ProtocolName")
TYPES = ("ImageType", "AcquisitionContrast", "ComplexImageComponent")
KEYWORDS = (*TIMES, *AGENT_NAMES, *AGENT_AMOUNTS, *DESCRIPTIONS, *TYPES, "ScanningSequence", "SeriesNumber")
MANUFACTURER = "ptrt"
LONGEST_DESCRIPTION = 256
LONGEST_ECHO_MS = 1000  # more is a sidecar that has milliseconds for seconds

# What operators and anonymisers put in Contrast/Bolus Agent when nothing was given.
_NO_AGENT = (
    r"(?:no|non|none|not|n|n a|na|nil|null|false|off|without|w o|wo|pre|precontrast|noncontrast|unenhanced"
    r"|native?|plain|ohne|keine?|nein|sans|sin|unknown|anonymi[sz]ed|anonymous|removed)(?: .*)?|[0 ]*(?:ml|cc)?"
)
_TYPES = {
    r"P|PHASE(?: MAP)?": words.PHASE,
    r"PERFUSION.*|ASL|.*CB[FV]|MTT|TTP": words.PERFUSION,
    r"DIFFUSION.*|E?ADC|TRACEW|FA": words.DIFFUSION,
    r"FIELD ?MAP.*|B[01](?: MAP)?": words.FIELD_MAP,
    r".*MAP|T[12] ?RHO": words.MAP,
    r"I|IMAGINARY": words.COMPLEX,
    r"FMRI": words.FUNCTIONAL,
    r"PROJECTION IMAGE|MA?X? ?IP|MNIP|MIN ?IP": words.PROJECTION,
    r"SUB|SUBTRACTION": words.SUBTRACTION,
    r"SWI|T2 STAR": words.T2_STAR,
    r"PROTON DENSITY": words.PROTON_DENSITY,
    r"STIR": words.STIR,
    r"LOCALI[SZ]ER": words.LOCALISER,
}


def described(tags: Tags) -> Words:
    """The series' description, and its protocol's name for whatever that leaves open."""
    first, second = (
        read_words(" ".join(_texts(tags, keyword))[:LONGEST_DESCRIPTION], has_subject=False) for keyword in DESCRIPTIONS
    )
    if not second.contrast and any(_texts(tags, DESCRIPTIONS[0])):
        return first  # on GE scanners the protocol is the whole exam's, such as "Brain with contrast"
    chosen = first if first.contrast or first.other else second
    return replace(chosen, enhanced=second.enhanced if first.enhanced is None else first.enhanced)


def other_by_type(tags: Tags) -> str | None:
    values = [value.upper().replace("_", " ") for value in _texts(tags, *TYPES)]
    return next((what for kind, what in _TYPES.items() for value in values if re.fullmatch(kind, value)), None)


def by_timing(tags: Tags) -> tuple[str | None, str | None]:
    """The contrast, or else what other image it is, where TR, TE and TI leave no room for doubt."""
    repetition, echo, inversion = (_number(tags, keyword) for keyword in TIMES)
    sequence = set(re.findall(r"[A-Z]+", " ".join(_texts(tags, "ScanningSequence"))))
    if not repetition or not echo or echo > LONGEST_ECHO_MS or "EP" in sequence:
        return None, None
    if inversion:
        if 1500 <= inversion <= 3200 and echo >= 70 and repetition >= 4000:
            return "flair", None
        if 100 <= inversion <= 300 and repetition >= 1500 and "GR" not in sequence:
            return None, words.STIR
        return ("t1" if 400 <= inversion <= 1400 and echo <= 30 else None), None
    if "GR" in sequence:
        return None, (words.T2_STAR if echo >= 15 else None)
    if "SE" not in sequence or "IR" in sequence:
        return None, None
    if repetition >= 1800:
        return ("t2" if echo >= 70 else None), (words.PROTON_DENSITY if echo <= 35 else None)
    return ("t1" if repetition <= 900 and echo <= 30 else None), None


def agent_was_given(tags: Tags) -> bool | None:
    """The most specific statement wins: a frame's own, then the agent's name, then its amount."""
    if answers := set(_texts(tags, AGENT_GIVEN)) & {"YES", "NO"}:
        return "YES" in answers
    names = [" ".join(re.findall(r"[^\W_]+", text.lower())) for text in _texts(tags, *AGENT_NAMES)]
    if any(names):
        return True if not all(re.fullmatch(_NO_AGENT, name) for name in names) else None
    return True if any(_number(tags, keyword) for keyword in AGENT_AMOUNTS) else None


def says_derived(tags: Tags) -> bool:
    """Computed from another series, as a reformat is."""
    return _texts(tags, "ImageType")[:1] == ["DERIVED"]


def says_synthetic(tags: Tags) -> bool:
    marks = set(_texts(tags, "SyntheticData", "Manufacturer"))
    return bool(marks & {"YES", MANUFACTURER}) or "SYNTHETIC" in _texts(tags, "ImageType")


def _texts(tags: Tags, *keywords: str) -> list[str]:
    values = (tags.get(keyword) for keyword in keywords)
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    return [text.strip() for part in parts if part is not None for text in str(part).split("\\")]


def _number(tags: Tags, keyword: str) -> float | None:
    """None unless it is positive: scanners write 0 for a time that does not apply."""
    value = tags.get(keyword)
    return value if isinstance(value, int | float) and value > 0 else None
