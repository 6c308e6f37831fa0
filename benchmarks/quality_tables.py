"""The quality benchmark's scores, summed up by task and as Markdown."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from ptrt.benchmarks.paired_results import Column, markdown, task_title
from ptrt.runtime.core.tasks import Task

TOTALLED = ("lesions", "lesions_kept", "lesions_invented")
# Each column's cell, and the only targets that it means something for.
COLUMNS = {
    "Middle slice": ("{mid_ssim:.1f} / {mid_psnr:.2f}", ()),
    "Brain": ("{brain_ssim:.1f} / {brain_psnr:.1f}", ()),
    "Tumour": ("{tumour_ssim:.1f} / {tumour_psnr:.1f}", ()),
    "Detail": ("{detail:.2f}", ()),
    "Slice gap": ("{z_gap_ssim:+.3f}", ()),
    "Lesions kept": ("{lesions_kept} of {lesions}", ("t2", "flair")),
    "Invented": ("{lesions_invented}", ("t1c", "t2", "flair")),
    "Bright mL": ("{bright_ml:.2f} / {most_bright_ml:.2f}", ("flair",)),
    "SD / edges": ("{sd_spearman:.2f} / {gradient_spearman:.2f}", ()),
}
KEY = (
    "Means over subjects; lesion counts are totals. Middle slice, Brain and Tumour are SSIM in % / PSNR in dB. "
    "Bright mL is the mean / the worst subject's. SD / edges is the Spearman correlation with the error of the "
    "deviation map / of the first source's gradient."
)


def summary(columns: Mapping[str, Column]) -> dict[str, float]:
    """Over the subjects that have each score: totals of counts, and means of the rest."""
    known = {name: [value for value in values if value is not None] for name, values in columns.items()}
    found = {name: round((sum if name in TOTALLED else fmean)(values), 4) for name, values in known.items() if values}
    return found | {"most_bright_ml": max(known["bright_ml"])}


def quality_table(results: dict[str, Any]) -> str:
    """Columns that no task has are left out."""
    tasks = {Task.from_key(key): entry for key, entry in results["tasks"].items()}
    columns = {
        "Task": list(map(task_title, tasks)),
        "n": [_count(entry) for entry in tasks.values()],
        **{title: [_cell(title, task, entry["summary"]) for task, entry in tasks.items()] for title in COLUMNS},
    }
    shown = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    parts = [markdown(list(shown), zip(*shown.values(), strict=True)), f"{KEY} Run on {', '.join(results['ran_on'])}."]
    if results["failed"]:
        parts.append(f"Refused, and left out of the table: {len(results['failed'])} of the runs.")
    return "\n\n".join(parts) + "\n"


def _count(entry: dict[str, Any]) -> str:
    compared, made = sum(value is not None for value in entry["scores"].get("brain_ssim", ())), len(entry["subjects"])
    return str(made) if compared in (0, made) else f"{made} ({compared} with a real scan)"


def _cell(title: str, task: Task, figures: dict[str, float]) -> str:
    form, targets = COLUMNS[title]
    try:
        return form.format(**figures) if not targets or task.target in targets else "-"
    except KeyError:
        return "-"
