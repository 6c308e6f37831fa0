"""What the words of a file name, folder name or series description say about a scan."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from unicodedata import normalize


def _each(words: str, meaning: str) -> dict[str, str]:
    return dict.fromkeys(words.split(), meaning)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


PHASE, MAP, PERFUSION, DIFFUSION = "a phase image", "a parameter map", "a perfusion series", "a diffusion scan"
COMPLEX, T2_STAR, LOCALISER = "a real or imaginary image", "a T2*-weighted scan", "a localiser"
PROTON_DENSITY, STIR, PROJECTION = "a proton-density scan", "a STIR scan", "a projection"
FUNCTIONAL, FIELD_MAP, SUBTRACTION = "a functional scan", "a field map", "a subtraction"
DOUBLE_INVERSION, STEADY_STATE = "a double inversion recovery scan", "a steady-state gradient-echo scan"

_T1_SEQUENCES = _set("mprage memprage bravo spgr fspgr irspgr irfspgr")
_CONTRASTS = {
    **_each("t1 t1w t1wi t1n t1weighted", "t1"),
    **dict.fromkeys(_T1_SEQUENCES, "t1"),
    **_each("t2 t2w t2wi t2weighted", "t2"),
    **_each("flair fla t2f darkfluid", "flair"),
}
_OTHERS = {
    **_each("adc eadc dwi dti diffusion tracew", DIFFUSION),
    **_each("perfusion perf pwi asl pasl pcasl dsc dce cbf cbv rcbv rcbf", PERFUSION),
    **_each("swi swan hemo", T2_STAR),
    **_each("fieldmap fmap phasediff", FIELD_MAP),
    **_each("bold fmri", FUNCTIONAL),
    **_each("localizer localiser scout aahscout survey", LOCALISER),
    **_each("tof mra angio", "an angiogram"),
    **_each("subtraction subtracted subtr subtraktion soustraction", SUBTRACTION),
    **_each("ciss ci3d fiesta bffe btfe bssfp trufi truefisp", STEADY_STATE),
    **_each("t1wdividedbyt2w", MAP),
    **_each("stir", STIR),
}
# Also common in subjects' names, so they count only after the contrast, or as the last word.
_LATE_OTHERS = {
    **_each("phase ph pha", PHASE),
    **_each("imaginary imag", COMPLEX),
    **_each("map maps mapping rho ratio relaxometry pve biasfield", MAP),
    **_each("star starw", T2_STAR),
    **_each("mip mnip", PROJECTION),
}
_LAST_OTHERS = {**_each("pd pdw", PROTON_DENSITY), "fa": DIFFUSION, "ct": "a CT scan", "pet": "a PET scan"}
_GRADIENT_ECHO = _set("gre ffe fl2d mpgr")
_LABELS = _set(
    "mask masks brainmask brainmasks betmask seg dseg probseg segm segmentation segmentations label labels roi"
)
_AGENTS = _set(
    "ce gd gad gado gadolinium gadolinio gadovist gadavist dotarem magnevist multihance prohance omniscan clariscan "
    "contrast contraste contrasto contrasted kontrast kontrastmittel km mdc cm enh enhanced inj injection injecte "
    "injecté контраст контрастом контраста 增强 造影 조영"
)
# Languages inflect the word, and the drugs' names come with and without their salts.
_AGENT_STEMS = tuple(
    _set(
        "kontrast kontraszt contrast контраст gadobut gadoter gadopent gadoben gadodiam gadoxet gadopicl gadovers "
        "gadolin elucirem vueway primovist eovist optimark"
    )
)
_LACKING = ("siz", "sız", "los", "less", "free", "frei")
_INITIALS = _set("km mdc cm")
_WITHOUT = _set("pre pré no non not wo o without before ohne vor sans avant sin senza sem zonder utan bez без 非")
_WITH = _set("post w with mit nach avec apres après con com met")
_NATIVE = _set("pre pré nativ native plain unenhanced nc 平扫 単純")
_EVENTS = _set("op operative surgery treatment tx rt therapy biopsy resection")
_SCANNER = (
    _set(
        "ax axi axial tra trans transverse sag sagittal cor coronal obl 2d 3d iso se tse fse frfse tfe tfl ir tir tirm "
        "spc space cube vista vibe mpr fl3d flash blade prop propeller fs fatsat spir sense wip p2 p3 nd weighted"
    )
    | _GRADIENT_ECHO
    | _T1_SEQUENCES
)
PROCESSING = _set(
    "bet raw brain skull stripped skullstripped ss defaced normalized normalised norm n4 unbiased bias corrected reg "
    "coreg registered resampled preproc preprocessed processed masked"
)
_RELATIONS = _set("from in on onto to reg coreg registered")
_REFERENCE_TAIL = _set("c ce gd space")
_NO_AGENT_BEFORE = _EVENTS | _set("processed processing proc normalized normalised norm adjusted matched stretched")
_KNOWN = _SCANNER.union(
    _CONTRASTS, _OTHERS, _LATE_OTHERS, _AGENTS, _WITHOUT, _WITH, _NATIVE, _EVENTS, PROCESSING, "+c*"
)


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))


# Patterns stay text until a name needs them: most names need none, and compiling would delay every start.
_GLUE = _any_of(_KNOWN - {"o", "ph"})
_GLUED = (
    rf"([23]d|ax|axi|axial|sag|cor|tra|ce?|gd|pre|post|[se](?=t[12]w))?({_any_of(_CONTRASTS)})((?:{_GLUE})*)"
    rf"|(pre|post|non?|wo|with|非)({_any_of(_AGENTS | _EVENTS)})()"
)
_LONGEST_GLUED = 32
_TOKEN = re.compile(r"dark[-_ ]?fluid|[^\W_]+|[+*]", re.IGNORECASE)
_SEPARATORS = "-_. ("


class _Word(NamedTuple):
    text: str
    start: int
    """Where its token begins. Words that were written as one share a token."""
    end: int


@dataclass(frozen=True)
class Words:
    before: str
    """What precedes the description of the scan, which is usually the subject. All of the text if there is none."""
    after: tuple[str, ...] = ()
    """The unknown words that follow it: a subject, a visit, a series number or a site's own terms."""
    contrast: str | None = None
    """Without regard to an agent."""
    enhanced: bool | None = None
    other: str | None = None
    """What it is, if it is an image that ptrt cannot use."""
    labels: bool = False
    from_scanner: bool = False
    """It has a word of a scanner's protocol, such as `sag` or `tse`."""
    opens_with_post: bool = False
    """As `post_t1` and `A_POST_AX_T1` do. That tells of an agent, unless other scans show it to be a visit."""


def read_words(text: str, *, has_subject: bool = True) -> Words:
    """Words before the contrast may be a subject's name, so there they count only if they lead up to it."""
    found = _without_reference(_words(text, freely=not has_subject))
    words = [word.text for word in found]
    anchor = _anchor(words)
    if anchor is None and has_subject:
        return Words(text, other=next(_abbreviated(words, None, has_subject), None))
    start = _start(words, anchor) if has_subject and anchor is not None else 0
    while start and found[start - 1].start == found[start].start:
        start -= 1
    described, late = words[start:], words[anchor or 0 :]
    contrast = _contrast(words, start, anchor)
    others = [_OTHERS.get(word) for word in described] + [_LATE_OTHERS.get(word) for word in late]
    if contrast == "t2" and (_GRADIENT_ECHO.intersection(described) or late[1:2] == ["*"]):
        others.append(T2_STAR)
    if not contrast and words:
        others.append(_LAST_OTHERS.get(words[-1]))
    others += _abbreviated(words, contrast, has_subject)
    lead = words[:start]
    return Words(
        before=text[: found[start].start].rstrip(_SEPARATORS) if found else text,
        after=tuple(text[word.start : word.end] for word in found[(anchor or 0) + 1 :] if word.text not in _KNOWN),
        contrast=contrast,
        enhanced=_agent(described),
        other=next(filter(None, others), None),
        labels=bool(_LABELS.intersection(described)),
        from_scanner=bool(_SCANNER.intersection(described)),
        opens_with_post=lead[-1:] == ["post"] and (all(map(str.isdigit, lead[:-1])) or words[start] in _SCANNER),
    )


def _abbreviated(words: Sequence[str], contrast: str | None, has_subject: bool) -> Iterator[str]:
    """In a name, `sub` is more often a subject and `dir` a folder, so there they need a protocol's word beside them."""
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_protocol = not has_subject or after in _SCANNER - _T1_SEQUENCES
        is_protocol |= not after and (before in _SCANNER or bool(contrast))
        if word == "sub" and is_protocol and (not after or after in _KNOWN):
            yield SUBTRACTION
        if word == "dir" and (is_protocol or before in _SCANNER) and after not in ("ap", "pa", "lr", "rl"):
            yield DOUBLE_INVERSION


def _words(text: str, freely: bool) -> list[_Word]:
    words = []
    for token in _TOKEN.finditer(text):
        word = re.sub(r"[-_ ]", "", normalize("NFKC", token[0]).casefold())
        minus = (
            word in ("c", "gd")
            and (  # "C-" and " -C", as against "C+"
                re.match(r"-(?![^\W_])", text[token.end() :]) or text[: token.start()].endswith((" -", "_-", "(-"))
            )
        )
        words += [_Word(part, *token.span()) for part in (["no", word] if minus else _split(word, freely))]
    return words


def _split(word: str, freely: bool) -> list[str]:
    """T1postcontrast is three words. In a name only a few forms are split, since `set1` is not `se` and `t1`."""
    if word in _KNOWN or len(word) > _LONGEST_GLUED:
        return [word]
    might = any(part in word for part in _CONTRASTS) or word.startswith(("pre", "post", "no", "w", "非"))
    if might and (match := re.fullmatch(_GLUED, word)):
        lead, middle, rest = (match[1], match[2], match[3]) if match[2] else (match[4], match[5], "")
        leads = {"c": ["ce"], "s": [], "e": [], None: []}.get(lead, [lead])
        return [*leads, middle, *re.findall(_GLUE, rest)]
    parts = re.findall(_GLUE, word) if freely else []
    if "".join(parts) == word:
        return parts
    if word.isalpha() and word.startswith(_AGENT_STEMS) and word.removeprefix("contrast") not in _NO_AGENT_BEFORE:
        return ["no", "gd"] if word.endswith(_LACKING) else ["gd"]
    return [word]


def _without_reference(found: list[_Word]) -> list[_Word]:
    """Drop the other scan that a name refers to, as in `t2_from_t1`, `t2_reg_to_t1ce` and `flair_t1space`.

    `t2_to_t1` could also be a synthetic T1. Read as a T2, it is refused when its image turns out not to be one.
    """
    words = [word.text for word in found]
    places = [at for at, word in enumerate(words) if word in _CONTRASTS]
    for own, other in pairwise(places):
        stop = next((at for at in range(other + 1, len(words)) if words[at] not in _REFERENCE_TAIL), len(words))
        # SPACE is also a sequence, but `t2_space_flair` names one scan.
        in_space = "space" in words[other - 1 : stop] and _CONTRASTS[words[other]] not in (
            "flair",
            _CONTRASTS[words[own]],
        )
        start = next((at for at in range(own, other) if words[at] in _RELATIONS), other if in_space else None)
        if start is not None:
            return _without_reference(found[:start] + found[stop:])
    return found


def _anchor(words: Sequence[str]) -> int | None:
    """The word that says what the scan is, which is the last contrast if there is one."""
    places = [at for at, word in enumerate(words) if word in _CONTRASTS]
    telling = (
        at
        for at, word in enumerate(words)
        if word in _OTHERS
        or word in _LABELS
        or words[at : at + 2] in (["+", "c"], ["field", "map"], ["field", "mapping"])
        or (at == len(words) - 1 and (word in _LATE_OTHERS or word in _LAST_OTHERS or word in _AGENTS - _INITIALS))
    )
    return places[-1] if places else next(telling, None)


def _start(words: Sequence[str], anchor: int) -> int:
    start, family = anchor, {_CONTRASTS.get(words[anchor])}
    for at in reversed(range(anchor)):
        word, following = words[at], words[at + 1]
        contrast = _CONTRASTS.get(word)
        if contrast and (contrast in family or family == {"flair"} or (family, contrast) == ({"t2"}, "flair")):
            family.add(contrast)
        elif not (
            word in _SCANNER
            or word in _OTHERS
            or word in _LABELS
            or (word in _AGENTS and (at or word not in _INITIALS))
            or (word in _WITHOUT | _WITH and (following in _AGENTS or (at and words[at - 1] in _SCANNER)))
            or (word == "c" and "+" in (following, *words[at - 1 : at]))
            or word == "+"
            or (word == "pd" and family == {"t2"} and not _SCANNER.isdisjoint(words))  # a dual echo
        ):
            break
        start = at
    return start


def _contrast(words: Sequence[str], start: int, anchor: int | None) -> str | None:
    if anchor is None or words[anchor] not in _CONTRASTS:
        return None
    named = {_CONTRASTS.get(word) for word in words[start : anchor + 1]}
    if "flair" in named:
        return "t1" if "t1" in named else "flair"  # GE's "T1 FLAIR" is a T1
    return _CONTRASTS[words[anchor]]


def _agent(words: Sequence[str]) -> bool | None:
    """Whether they say that a contrast agent was given, say that none was, or say nothing."""
    said, native = None, False
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_c = word == "c" and (_CONTRASTS.get(before) == "t1" or before in _WITHOUT | _WITH or "+" in (before, after))
        if (word in _AGENTS and not (word == "contrast" and after in _NO_AGENT_BEFORE - _EVENTS)) or is_c:
            is_without = before in _WITHOUT or (before, word) == ("s", "contraste")
            said = not is_without and after not in ("no", "none", "false", "free", "pre")
        elif (word == "post" and after not in _NO_AGENT_BEFORE) or (word == "+" and not after):
            said = said is not False
        native |= word in _NATIVE and after not in _EVENTS
    return False if said is None and native else said
