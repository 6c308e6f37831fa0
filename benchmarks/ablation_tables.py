"""The ablations' saved results as Markdown."""

from typing import Any

import numpy as np

from ptrt.benchmarks.paired_results import PAIRED_TESTS_KEY, markdown, mean, numbers, paired_tests, task_title
from ptrt.benchmarks.variants import FULL
from ptrt.runtime.core.tasks import PAPER_TASKS

TESTED = ("mid_ssim", "mid_psnr", "brain_ssim", "brain_psnr")
AVERAGED = {"brain_ssim": ".1f", "brain_psnr": ".2f", "detail": ".2f", "z_gap_ssim": "+.3f"}


def ablation_tables(results: dict[str, Any]) -> str:
    settings, tasks = results["settings"], list(map(task_title, PAPER_TASKS))
    scored = {name: variant for name, variant in results["variants"].items() if "scores" in variant}

    def grid(name: str, score: str) -> np.ndarray:
        """[task, subject]."""
        return numbers([scored[name]["scores"][task.key][score] for task in PAPER_TASKS])

    def per_task(name: str, first: str, second: str, form: str) -> list[str]:
        return [form.format(mean(a), mean(b)) for a, b in zip(grid(name, first), grid(name, second), strict=True)]

    quality = [
        [
            name,
            *per_task(name, "mid_ssim", "mid_psnr", "{:.1f} / {:.2f}"),
            *(format(mean(grid(name, score)), form) for score, form in AVERAGED.items()),
            f"{variant['parameters'] / 1e6:.2f}",
            f"{variant['gflop']:.1f}",
            f"{variant['seconds']:.1f}",
        ]
        for name, variant in scored.items()
    ]
    parts = [
        f"{settings['steps']} steps of batch {settings['batch']} on {settings['training_subjects']} subjects, "
        f"seed {settings['seed']}, {settings['device']}, PyTorch {settings['torch']}. "
        f"Means over {len(settings['subjects'])} held-out subjects; a task's cell is mid-slice SSIM / PSNR.",
        markdown(["Variant", *tasks, *AVERAGED, "M parameters", "GFLOP", "Training s"], quality),
    ]
    # A subject's three tasks share its anatomy, so they are averaged into one observation.
    by_subject = {score: {name: grid(name, score).mean(axis=0).tolist() for name in scored} for score in TESTED}
    if tests := paired_tests(by_subject, FULL):
        parts += [f"The paired unit is the subject, averaged over the tasks. {PAIRED_TESTS_KEY}", tests]
    if sampled := [name for name in scored if "sd_spearman" in scored[name]["scores"][PAPER_TASKS[0].key]]:
        rows = [[name, *per_task(name, "sd_spearman", "gradient_spearman", "{:.3f} / {:.3f}")] for name in sampled]
        parts += [
            "Spearman correlation with the absolute error: samples' standard deviation / source's gradient magnitude.",
            markdown(["Variant", *tasks], rows),
        ]
    for name, variant in results["variants"].items():
        if "error" in variant:
            parts.append(f"`{name}` failed: {variant['error']}")
        elif variant["skipped"]:
            parts.append(f"`{name}` skipped {variant['skipped']} steps that were not finite.")
    return "\n\n".join(parts) + "\n"
