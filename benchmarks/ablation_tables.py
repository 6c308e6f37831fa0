"""The saved results of short training runs, as Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from ptrt.benchmarks.paired_results import PAIRED_TESTS_KEY, markdown, mean, numbers, paired_tests, task_title
from ptrt.benchmarks.variants import FULL
from ptrt.runtime.core.tasks import Task

Columns = Mapping[str, tuple[str, str]]
"""For each figure, its title and its format."""

IMAGE_SCORES: Columns = {"ssim": ("SSIM", ".1f"), "psnr": ("PSNR", ".2f"), "detail": ("Detail", ".2f")}
STEPS: Columns = {"steps": ("Training steps", "d")}
COSTS: Columns = {
    "parameters": ("Parameters", ",d"),
    "gflop": ("GFLOP a slice", ".1f"),
    "slice_ms": ("ms a slice", ".0f"),
    **STEPS,
}


def ablation_tables(results: dict[str, Any]) -> str:
    return variant_tables(results, IMAGE_SCORES, COSTS, tested=("ssim", "psnr"))


def variant_tables(results: dict[str, Any], scores: Columns, facts: Columns, tested: Sequence[str]) -> str:
    settings = results["settings"]
    scored = {name: variant for name, variant in results["variants"].items() if "scores" in variant}
    rows = [
        [
            name,
            *(format(mean(numbers(variant["scores"][key])), form) for key, (_, form) in scores.items()),
            *(format(variant[key], form) for key, (_, form) in facts.items()),
        ]
        for name, variant in scored.items()
    ]
    parts = [
        f"{task_title(Task.from_key(settings['task']))}, {settings['budget']} each, in batches of {settings['batch']} "
        f"from {settings['training_subjects']} subjects, seed {settings['seed']}. {settings['device']}, "
        f"threads: {settings['threads']}, PyTorch {settings['torch']}. "
        f"Means over {len(settings['subjects'])} held-out subjects.",
        markdown(["Variant", *(title for title, _ in (*scores.values(), *facts.values()))], rows),
    ]
    by_title = {scores[key][0]: {name: variant["scores"][key] for name, variant in scored.items()} for key in tested}
    if tests := paired_tests(by_title, FULL):
        parts += [PAIRED_TESTS_KEY, tests]
    for name, variant in results["variants"].items():
        if "error" in variant:
            parts.append(f"`{name}` failed: {variant['error']}")
        elif variant.get("skipped"):
            parts.append(f"`{name}` skipped {variant['skipped']} steps that were not finite.")
    return "\n\n".join(parts) + "\n"
