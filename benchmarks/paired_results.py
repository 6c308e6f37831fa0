"""Per-subject scores of rival methods: as compact JSON, and as Markdown tables with paired tests."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.evaluation.statistics import complete_cases, friedman, summarise, wilcoxon_holm
from ptrt.runtime.core.files import write_bytes
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.comparison import Scores

Column = list[float | None]


def by_score(subjects: Sequence[Scores]) -> dict[str, Column]:
    """A list per score, in the subjects' order. JSON has no NaN, so that becomes None."""
    return {key: [round(s[key], 4) if math.isfinite(s[key]) else None for s in subjects] for key in subjects[0]}


def numbers(columns: Column | Sequence[Column]) -> np.ndarray:
    return np.array(columns, dtype=float)


def mean(values: np.ndarray) -> float:
    return summarise(values.ravel().tolist()).mean


def save_results(path: Path, results: Mapping[str, Any], tables: str | None = None) -> None:
    """The tables go beside them, as Markdown."""
    write_bytes(path, json.dumps(results, separators=(",", ":"), allow_nan=False).encode() + b"\n")
    if tables is not None:
        write_bytes(path.with_suffix(".md"), tables.encode())


def task_title(task: Task) -> str:
    return str(task).replace("->", "→")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def paired_tests(scores: Mapping[str, Mapping[str, Sequence[float]]], reference: str) -> str:
    """A column per score, each one Holm family of the others against `reference`. Empty if none can be tested."""
    columns: dict[str, dict[str, str]] = {}
    for title, methods in scores.items():
        if reference not in methods or len(methods) < 2 or complete_cases(methods).shape[1] < 2:
            continue
        cells = columns[title] = {}
        for test in wilcoxon_holm(methods, reference):
            gain = np.subtract(methods[test.second], methods[reference])
            higher = f"{np.count_nonzero(gain > 0)}/{test.n}"
            cells[test.second] = f"{0 - test.median_difference:+.2f}, {higher}, p {test.p:.3f} ({test.p_holm:.3f})"
        if len(methods) > 2:
            cells["Friedman, all"] = f"p {friedman(methods).p:.2g}"
    if not columns:
        return ""
    names = next(iter(columns.values()))
    rows = ([name, *(cells[name] for cells in columns.values())] for name in names)
    return markdown([f"Minus {reference}", *columns], rows)


PAIRED_TESTS_KEY = "Each cell: median difference, subjects with a higher value, Wilcoxon p (Holm-corrected p)."
