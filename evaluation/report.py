"""A study as CSV, JSON, a self-contained HTML page and lines for the terminal."""

import math
from dataclasses import asdict, fields
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2

from ptrt.evaluation.boxplots import box_plot
from ptrt.evaluation.pictures import FULL_ERROR, ranking_score, worst_cases
from ptrt.evaluation.statistics import Summary
from ptrt.evaluation.study import Study
from ptrt.runtime.core.files import check_output, json_bytes, write_bytes
from ptrt.runtime.core.tables import csv_bytes
from ptrt.runtime.core.tasks import display
from ptrt.runtime.formats.names import LABELS

FORMAT_VERSION = 1
FILES = ("scores.csv", "summary.csv", "tests.csv", "results.json", "report.html")

_SUMMARY_COLUMNS = ["contrast", "score", "method", *(field.name for field in fields(Summary))]
_TEST_COLUMNS = ["contrast", "score", "test", "first", "second", "n", "median_difference", "statistic", "p", "p_holm"]
_LESIONS = ("lesions", "lesions_kept", "lesions_invented", "bright_ml")
_HEADLINES = {
    "scans": ("mid_ssim", "mid_psnr", "brain_ssim", "brain_psnr", "tumour_ssim", "z_gap_ssim", "detail", *_LESIONS),
    "labels": ("whole_dice", "core_dice", "enhancing_dice", "whole_hd95", "core_hd95", "enhancing_hd95"),
}
_METRICS = {"ssim": "SSIM (%)", "psnr": "PSNR (dB)", "dice": "Dice (%)", "hd95": "HD95 (mm)"}
_REGIONS = {
    "mid": "Middle slice",
    "mid_brain": "Middle slice, brain",
    "slice_tumour": "Largest tumour slice",
    "volume": "3D volume",
    "brain": "3D brain",
    "tumour": "3D tumour",
    "z_gap": "Inter-slice gap",
    "whole": "Whole tumour",
    "core": "Tumour core",
    "enhancing": "Enhancing tumour",
    "mean": "Mean of regions",
}
_TITLES = {
    "z_gap_ssim": "Inter-slice gap: SSIM (fraction)",
    "detail": "Detail (1 is as sharp as real)",
    "lesions": "Bright lesions in the real scan",
    "lesions_kept": "Bright lesions kept",
    "lesions_invented": "Bright lesions invented",
    "bright_ml": "Largest bright region (mL)",
}

Row = dict[str, Any]


def check_folder(folder: Path, *, overwrite: bool) -> None:
    """Refuse, before any scoring, a folder that the report cannot go in."""
    for name in FILES:
        check_output(folder / name, overwrite=overwrite)


def write_report(study: Study, folder: Path, *, worst: int = 3, threads: int | None = None) -> None:
    """Write FILES, replacing any that exist. All are made before the first is written."""
    cases, summaries, tests = _case_rows(study), _summary_rows(study), _test_rows(study)
    results = {
        "format_version": FORMAT_VERSION,
        "versions": {name: metadata.version(name) for name in ("ptrt", "numpy", "scipy", "surface-distance")},
        "methods": study.methods,
        "label_numbering": asdict(study.numbering),
        "cases": cases,
        "summary": summaries,
        "tests": tests,
        **{name: [asdict(remark) for remark in getattr(study, name)] for name in ("unpaired", "failed", "notes")},
    }
    contents = (
        csv_bytes(list({column: None for row in cases for column in row}), cases),
        csv_bytes(_SUMMARY_COLUMNS, summaries),
        csv_bytes(_TEST_COLUMNS, tests),
        json_bytes(results),
        _page(study, results["versions"], worst, threads).encode(errors="backslashreplace"),
    )
    for name, content in zip(FILES, contents, strict=True):
        write_bytes(folder / name, content)


def summary_lines(study: Study) -> list[str]:
    """The means of the main scores, as an aligned table for each contrast."""
    lines = []
    for contrast, measures in study.measures.items():
        scores = [score for score in _headlines(contrast) if score in measures]
        table = [[contrast, "n", *scores]]
        for method, summary in measures[ranking_score(contrast)].summaries.items():
            found = (measures[score].summaries.get(method) for score in scores)
            means = [_number(s.mean if s else math.nan, score) for s, score in zip(found, scores, strict=True)]
            table.append([method, str(summary.n), *means])
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines += ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table] + [""]
    return lines


def _case_rows(study: Study) -> list[Row]:
    return [
        {
            "method": case.pair.method,
            "subject": case.pair.subject,
            "contrast": case.pair.contrast,
            "synthetic": case.pair.synthetic.shown,
            "real": case.pair.real.shown,
            **_defined(case.scores),
        }
        for case in study.cases
    ]


def _summary_rows(study: Study) -> list[Row]:
    return [
        {"contrast": contrast, "score": score, "method": method, **_defined(asdict(summary))}
        for contrast, measures in study.measures.items()
        for score, measure in measures.items()
        for method, summary in measure.summaries.items()
    ]


def _test_rows(study: Study) -> list[Row]:
    rows: list[Row] = []
    for contrast, measures in study.measures.items():
        for score, measure in measures.items():
            about = {"contrast": contrast, "score": score}
            if test := measure.friedman:
                rows.append({**about, "test": "friedman", "n": test.n, "statistic": test.statistic, "p": test.p})
            rows += [{**about, "test": "wilcoxon", **asdict(pairwise)} for pairwise in measure.wilcoxon]
    return rows


def _defined(values: dict[str, float]) -> Row:
    """JSON has no NaN."""
    return {key: None if math.isnan(value) else value for key, value in values.items()}


def _headlines(contrast: str) -> tuple[str, ...]:
    return _HEADLINES["labels" if contrast == LABELS else "scans"]


def _title(score: str) -> str:
    region, _, metric = score.rpartition("_")
    return _TITLES.get(score) or f"{_REGIONS[region]}: {_METRICS[metric]}"


def _number(value: float, score: str) -> str:
    return "-" if math.isnan(value) else f"{value:.{4 if score == 'z_gap_ssim' else 2}f}"


def _page(study: Study, versions: object, worst: int, threads: int | None) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        contrast_title=display,
        score_title=_title,
        number=_number,
        p_value=lambda p: "< 0.001" if p < 0.001 else f"{p:.3f}",
    )
    template = resources.files("ptrt.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        study=study,
        versions=versions,
        strips=worst_cases(study, worst, threads),
        box_plot=box_plot,
        ranking_score=ranking_score,
        full_error=FULL_ERROR,
        labels=LABELS,
    )
