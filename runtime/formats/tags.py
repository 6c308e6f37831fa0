"""What a scan's acquisition tags say about it. DICOM and BIDS sidecars share their names."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED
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
KEYWORDS = (
    *(*TIMES, *AGENT_NAMES, *AGENT_AMOUNTS, *DESCRIPTIONS, *TYPES),
    *("ScanningSequence", "SeriesNumber", "BodyPartExamined", "NumberOfFrames"),
)
MANUFACTURER = "ptrt"
LONGEST_DESCRIPTION = 256
LONGEST_ECHO_MS = 1000  # more is a sidecar that has milliseconds for seconds
SAME_ECHO = 0.1  # some scanners report an echo time that drifts a little from slice to slice
_SHORT_ECHO_MS = 50  # a T1 or proton-density scan has less, and a T2 or FLAIR more
_FLUID_T1_MS = 4300
_LATEST_FLAIR = 1.2  # times the TI that nulls fluid; a second inversion needs the first to come earlier still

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
    r"DIR": words.DOUBLE_INVERSION,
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
    sequence = _sequence(tags)
    if not repetition or not echo or echo > LONGEST_ECHO_MS or "EP" in sequence:
        return None, None
    if inversion:
        if inversion >= 1500 and echo >= 70 and repetition >= 4000:
            nulling = _FLUID_T1_MS * math.log(2 / (1 + math.exp(-repetition / _FLUID_T1_MS)))
            if inversion > _LATEST_FLAIR * nulling:
                return None, words.DOUBLE_INVERSION
            return ("flair" if inversion <= 3200 else None), None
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


def is_steady_state(tags: Tags) -> bool:
    """A fast gradient echo, which a protocol may call T2 for its bright fluid."""
    return _sequence(tags) == {"GR"} and (_number(tags, "RepetitionTime") or math.inf) < 20


def possible_contrasts(tags: Tags) -> tuple[str, ...]:
    """Those that the sequence does not rule out."""
    if "EP" in _sequence(tags):
        return ()
    if not (echo := _number(tags, "EchoTime")) or echo > LONGEST_ECHO_MS:
        return CONTRASTS
    return ("t1", ENHANCED) if echo < _SHORT_ECHO_MS else ("t2", "flair")


def t2_echo(times: Iterable[float]) -> float | None:
    """The least echo time of the T2 half, if these are the two echoes of a proton-density and T2 series."""
    distinct = set(times) - {0}
    halves = [[time for time in distinct if (time < _SHORT_ECHO_MS) is short] for short in (True, False)]
    is_dual = all(half and max(half) - min(half) <= SAME_ECHO * max(half) for half in halves)
    return min(halves[1]) if is_dual and min(halves[1]) > 1.5 * max(halves[0]) else None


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


def labels(tags: Tags) -> list[str]:
    """The series' description, and the part of the body."""
    return [" ".join(_texts(tags, key))[:LONGEST_DESCRIPTION] for key in (DESCRIPTIONS[0], "BodyPartExamined")]


def _sequence(tags: Tags) -> set[str]:
    return set(re.findall(r"[A-Z]+", " ".join(_texts(tags, "ScanningSequence"))))


def _texts(tags: Tags, *keywords: str) -> list[str]:
    values = (tags.get(keyword) for keyword in keywords)
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    return [text.strip() for part in parts if part is not None for text in str(part).split("\\")]


def _number(tags: Tags, keyword: str) -> float | None:
    """None unless it is positive: scanners write 0 for a time that does not apply."""
    value = tags.get(keyword)
    return value if isinstance(value, int | float) and value > 0 else None
