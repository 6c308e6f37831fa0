"""Summaries and paired tests. A method's values are one per subject, in the same order for every method."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

EXACT_UP_TO = 50  # subjects; SciPy's own limit for the exact distribution


@dataclass(frozen=True)
class Summary:
    n: int
    mean: float
    sd: float
    median: float
    q1: float
    q3: float
    min: float
    max: float


@dataclass(frozen=True)
class Friedman:
    n: int
    statistic: float
    p: float
    mean_ranks: dict[str, float]
    """Rank 1 is the lowest value."""


@dataclass(frozen=True)
class Wilcoxon:
    first: str
    second: str
    n: int
    median_difference: float
    """First minus second."""
    statistic: float
    p: float
    p_holm: float


def summarise(values: Sequence[float]) -> Summary:
    """Of the values that are not NaN. The standard deviation is the sample's, and NaN for one value."""
    known = np.array([value for value in values if not math.isnan(value)])
    if not known.size:
        return Summary(0, *[math.nan] * 7)
    sd = float(known.std(ddof=1)) if known.size > 1 else math.nan
    return Summary(known.size, float(known.mean()), sd, *np.percentile(known, [50, 25, 75, 0, 100]).tolist())


def complete_cases(methods: Mapping[str, Sequence[float]]) -> np.ndarray:
    """A row per method and a column per subject, without the subjects for whom any method has NaN."""
    if len({len(values) for values in methods.values()}) != 1:
        raise ValueError("every method needs one value per subject; use NaN for a missing one")
    table = np.array([list(values) for values in methods.values()], dtype=float)
    return table[:, ~np.isnan(table).any(axis=0)]


def friedman(methods: Mapping[str, Sequence[float]]) -> Friedman:
    """Do three or more methods differ at all? Chi-squared approximation, corrected for ties."""
    table = _testable(methods, least=3)
    ranks = dict(zip(methods, stats.rankdata(table, axis=0).mean(axis=1).tolist(), strict=True))
    # With nothing but ties the statistic is 0/0, and there is no evidence of a difference.
    statistic, p = (0, 1) if (table == table[0]).all() else stats.friedmanchisquare(*table)
    return Friedman(table.shape[1], float(statistic), float(p), ranks)


def wilcoxon_holm(methods: Mapping[str, Sequence[float]], reference: str | None = None) -> list[Wilcoxon]:
    """Two-sided signed-rank tests of every pair, or of `reference` against each other method, as one Holm family."""
    rows = dict(zip(methods, _testable(methods, least=2), strict=True))
    pairs = list(combinations(rows, 2)) if reference is None else [(reference, b) for b in rows if b != reference]
    differences = [rows[first] - rows[second] for first, second in pairs]
    tests = [_signed_rank(difference) for difference in differences]
    adjusted = holm([p for _, p in tests])
    return [
        Wilcoxon(*pair, difference.size, float(np.median(difference)), *test, p_holm)
        for pair, difference, test, p_holm in zip(pairs, differences, tests, adjusted, strict=True)
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(order.size)
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(order.size, 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _testable(methods: Mapping[str, Sequence[float]], least: int) -> np.ndarray:
    if len(methods) < least:
        raise ValueError(f"this test compares {least} or more methods, not {len(methods)}")
    table = complete_cases(methods)
    if table.shape[1] < 2:
        raise ValueError(f"a paired test needs 2 or more subjects that every method has, not {table.shape[1]}")
    return table


def _signed_rank(differences: np.ndarray) -> tuple[float, float]:
    """Zero differences are dropped, as Wilcoxon did."""
    differences = differences[differences != 0]
    if differences.size > EXACT_UP_TO:
        result = stats.wilcoxon(differences)
        return float(result.statistic), float(result.pvalue)
    # With ties, which Dice and HD95 often have, SciPy's answer for few subjects depends on its version and can take
    # seconds. Counting sign patterns by their rank sum is exact with ties too; doubling makes mid-ranks whole.
    ranks = (2 * stats.rankdata(np.abs(differences))).astype(int)
    chance = np.ones(1)
    for rank in ranks:
        chance = (np.pad(chance, (0, rank)) + np.pad(chance, (rank, 0))) / 2
    smaller = int(min(ranks[differences > 0].sum(), ranks[differences < 0].sum()))
    return smaller / 2, min(2 * float(chance[: smaller + 1].sum()), 1.0)
