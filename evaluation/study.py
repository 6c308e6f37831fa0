"""Scoring every pair of a real folder and its synthetic folders, and comparing the methods."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from nibabel.affines import voxel_sizes
from tqdm import tqdm

from ptrt.evaluation import statistics
from ptrt.evaluation.labels import NECROSIS, NUMBERINGS, OEDEMA, label_scores
from ptrt.evaluation.loading import Numbering, read_labels
from ptrt.evaluation.pairing import Pair, Remark, pair_folders
from ptrt.evaluation.reference import Reference
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import ALIASES, CONTRASTS
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.imaging.comparison import Scores

KINDS = (*CONTRASTS, LABELS)
MAX_DEFAULT_THREADS = 8  # each holds a pair in memory
REASONS_SHOWN = 5

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Case:
    pair: Pair
    scores: Scores
    notes: list[str]
    is_copy: bool = False


@dataclass(frozen=True)
class Measure:
    """One score of one contrast, across methods."""

    values: dict[str, dict[str, float]]
    """By method, then subject, where the score is defined."""
    summaries: dict[str, statistics.Summary]
    friedman: statistics.Friedman | None
    wilcoxon: list[statistics.Wilcoxon]


@dataclass(frozen=True)
class Study:
    methods: list[str]
    numbering: Numbering
    cases: list[Case]
    measures: dict[str, dict[str, Measure]]
    """By contrast, then score."""
    unpaired: list[Remark]
    failed: list[Remark]
    notes: list[Remark]


def evaluate_folders(
    real_dir: Path,
    synthetic_dirs: Sequence[Path],
    *,
    contrast: str | None = None,
    real_labels: str = "brats",
    synthetic_labels: str = "brats",
    threads: int | None = None,
    progress: bool = False,
) -> Study:
    """A pair that cannot be scored is listed and the rest go on. If none can, the request is refused."""
    contrast = contrast and ALIASES.get(contrast, contrast)
    if contrast not in (None, *KINDS):
        raise InputError(f"unknown contrast {contrast}; choose from {', '.join(KINDS)}")
    if not {real_labels, synthetic_labels} <= NUMBERINGS.keys():
        raise InputError(f"unknown label numbering; choose from {', '.join(NUMBERINGS)}")
    numbering = Numbering(real_labels, synthetic_labels)
    pairing = pair_folders(real_dir, synthetic_dirs, contrast)
    by_real: dict[Path, list[Pair]] = {}
    for pair in pairing.pairs:
        by_real.setdefault(pair.real.path, []).append(pair)
    groups = in_threads(partial(_score_group, numbering=numbering), list(by_real.values()), threads, progress=progress)
    outcome_of = {pair: outcome for group in groups for pair, outcome in group.items()}
    outcomes = [outcome_of[pair] for pair in pairing.pairs]
    failed = pairing.failed + [outcome for outcome in outcomes if isinstance(outcome, Remark)]
    cases, copies = _without_copies([outcome for outcome in outcomes if isinstance(outcome, Case)])
    if not cases:
        raise _nothing_scored(real_dir, failed + pairing.unpaired)
    notes = [case.pair.remark(note) for case in cases for note in case.notes]
    measures = {}
    for kind in KINDS:
        if group := [case for case in cases if case.pair.contrast == kind]:
            measures[kind] = _measures(group)
            notes += _coverage_notes(kind, group)
    return Study(pairing.methods, numbering, cases, measures, pairing.unpaired + copies, failed, notes)


def in_threads(
    work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int | None, progress: bool = False
) -> list[_Result]:
    """Decompression and NumPy release the GIL, so threads serve as well as processes would."""
    pool = ThreadPoolExecutor(threads or min(granted_threads(), MAX_DEFAULT_THREADS))
    try:
        results = pool.map(work, items)
        return list(tqdm(results, total=len(items), unit="scan", leave=False, disable=None if progress else True))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue


def _score_group(pairs: list[Pair], numbering: Numbering) -> dict[Pair, Case | Remark]:
    """Every method's answer to one real file."""
    reference = Reference(pairs[0])

    def score(pair: Pair) -> Case | Remark:
        try:
            return _score_labels(pair, numbering) if pair.contrast == LABELS else _score_scans(pair, reference)
        except InputError as error:
            return pair.remark(str(error))
        except MemoryError:
            return pair.remark("ran out of memory; lower --threads")

    return {pair: score(pair) for pair in pairs}


def _score_scans(pair: Pair, reference: Reference) -> Case:
    truth, synthetic, notes = reference.meet(pair.synthetic)
    comparison = truth.compare(synthetic)
    if comparison.gain < 0 or -comparison.synthetic.min() > 0.05 * comparison.synthetic.max():
        notes.append("has large negative values, and only a gain is fitted; if its background is not 0, shift it")
    if any(sibling.folders == pair.synthetic.folders != pair.real.folders for sibling in pair.siblings):
        notes.append(f"is scored against {pair.real.shown}, in another folder; check that it is of the same visit")
    notes += truth.misfits(comparison)
    if is_copy := bool(np.array_equal(comparison.synthetic, comparison.real)):
        notes.append("is a copy of the real scan")
    return Case(pair, comparison.scores() | truth.lesion_scores(synthetic), notes, is_copy)


def _score_labels(pair: Pair, numbering: Numbering) -> Case:
    predicted, real, volume = read_labels(pair, numbering)
    notes = []
    swapped, kept = (
        [np.count_nonzero((predicted == a) & (real == b)) for a, b in meetings]
        for meetings in (((NECROSIS, OEDEMA), (OEDEMA, NECROSIS)), ((NECROSIS, NECROSIS), (OEDEMA, OEDEMA)))
    )
    if sum(swapped) > 4 * sum(kept):
        notes.append("labels 1 and 2 look swapped, which spoils the core scores; check --synthetic-labels")
    return Case(pair, label_scores(predicted, real, voxel_sizes(volume.affine).tolist()), notes)


def _without_copies(cases: list[Case]) -> tuple[list[Case], list[Remark]]:
    """A segmenter's input folder holds real scans beside synthetic ones, and they would flatter the means.

    A folder of nothing but copies is someone checking the scale, and is scored.
    """
    mixed = {case.pair.method for case in cases if not case.is_copy and case.pair.contrast != LABELS}
    kept, copies = [], []
    for case in cases:
        if case.is_copy and case.pair.method in mixed:
            copies.append(case.pair.remark("is a copy of the real scan, and is left out"))
        else:
            kept.append(case)
    return kept, copies


def _nothing_scored(real_dir: Path, reasons: list[Remark]) -> InputError:
    more = f" | and {len(reasons) - REASONS_SHOWN} more" if len(reasons) > REASONS_SHOWN else ""
    return InputError(f"nothing to score against {real_dir}: {' | '.join(map(str, reasons[:REASONS_SHOWN]))}{more}")


def _measures(cases: list[Case]) -> dict[str, Measure]:
    measures = {}
    for score in cases[0].scores:
        values: dict[str, dict[str, float]] = {}
        for case in cases:
            if not math.isnan(case.scores[score]):
                values.setdefault(case.pair.method, {})[case.pair.subject] = case.scores[score]
        if values:
            measures[score] = _compared(values)
    return measures


def _compared(values: dict[str, dict[str, float]]) -> Measure:
    shared = _shared(values.values())
    table = {method: [scores[subject] for subject in shared] for method, scores in values.items()}
    return Measure(
        values,
        {method: statistics.summarise(list(scores.values())) for method, scores in values.items()},
        statistics.friedman(table) if len(shared) > 1 and len(table) > 2 else None,
        statistics.wilcoxon_holm(table) if len(shared) > 1 and len(table) > 1 else [],
    )


def _shared(groups: Iterable[Iterable[str]]) -> list[str]:
    return sorted(set.intersection(*map(set, groups)))


def _coverage_notes(kind: str, cases: list[Case]) -> list[Remark]:
    subjects: dict[str, list[str]] = {}
    for case in cases:
        subjects.setdefault(case.pair.method, []).append(case.pair.subject)
    shared = len(_shared(subjects.values()))
    if len(subjects) > 1 and shared < 2:
        reason = f"no tests for {kind}: they need 2 or more subjects that every method has, not {shared}"
    elif shared < max(map(len, subjects.values())):
        reason = f"the methods' {kind} means cover different subjects; the tests use the {shared} that all have"
    else:
        return []
    return [Remark("", "", reason)]
