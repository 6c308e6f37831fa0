"""What the steps and the KL term do for draws: on one frozen model, each variant learns them for the same time."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from scipy import ndimage
from typer import Argument, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.ablation_tables import IMAGE_SCORES, STEPS, variant_tables
from ptrt.benchmarks.held_out import Trial, default_images, like_real, predict, score
from ptrt.benchmarks.paired_results import by_score, save_results
from ptrt.benchmarks.variants import FULL
from ptrt.calibration.examples import Example
from ptrt.export.exporter import network_of
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.runtime.backends.weights import load_weights
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output
from ptrt.runtime.core.tasks import PAPER_TASKS, Task
from ptrt.runtime.imaging.comparison import Scores
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Window
from ptrt.training.budget import Budget
from ptrt.training.draws_only import draw_recipe, learn_draws, with_new_drawer
from ptrt.training.loop import choose_device
from ptrt.training.memory import keep_freed_memory
from ptrt.training.pool import Pool
from ptrt.training.subjects import DEPTH

RESULTS = "draws.json"
DRAWS = 8
BANDS = np.arange(1, 9) / 16  # their edges, in cycles a pixel
TAPER, REGION = 4, 15  # pixels
SCORES = {
    **IMAGE_SCORES,
    "spectrum_gap": ("Spectrum gap", ".2f"),
    "crps": ("CRPS", ".2f"),
    "region_crps": ("Regional CRPS", ".2f"),
    "spread": ("Spread", ".2f"),
}


def spectrum_gap(images: np.ndarray, real: np.ndarray) -> float:
    """The RMS difference in dB between two stacks' power in each band, away from the brain's edge."""
    inside = ndimage.minimum_filter(real > 0, (1, 2 * TAPER + 1, 2 * TAPER + 1))
    taper = ndimage.gaussian_filter(inside.astype(np.float32), (0, TAPER / 3, TAPER / 3))
    frequency = np.hypot(np.fft.fftfreq(real.shape[1])[:, None], np.fft.rfftfreq(real.shape[2]))

    def decibels(stack: np.ndarray) -> np.ndarray:
        centred = (stack - np.average(stack, weights=taper)) * taper
        power = (np.abs(np.fft.rfft2(centred)) ** 2).sum(axis=0)
        return 10 * np.log10(np.histogram(frequency, BANDS, weights=power)[0])

    return float(np.sqrt(np.mean((decibels(images) - decibels(real)) ** 2)))


def crps(draws: np.ndarray, real: np.ndarray) -> float:
    """The continuous ranked probability score of [draws, values], by the estimate that their number does not bias."""
    count = len(draws)
    ranks = 2 * np.arange(count) - (count - 1)
    return float(np.abs(draws - real).mean() - (ranks @ np.sort(draws, axis=0)).mean() / max(1, count * (count - 1)))


def draw_scores(example: Example, draws: np.ndarray) -> Scores:
    """Of [draws, N, H, W]. CRPS is in per cent of the real median."""
    real, brain = example.real, (example.real > 0) & example.slices.mask
    scaled = np.stack([like_real(one, example) for one in draws])  # or varying the brightness would count as spread
    each = [score(example, one) | {"spectrum_gap": spectrum_gap(one, real)} for one in scaled]

    def regional(images: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(images * brain, REGION, axes=(-2, -1))[..., brain]

    error, unit = (scaled.mean(0) - real)[brain], float(np.median(real[brain])) / 100
    # The mean of a few draws errs by their own variance too, so right draws would otherwise score under 1.
    variance = scaled[:, brain].var(0, ddof=len(draws) > 1).mean() * (1 + 1 / len(draws))
    return {key: float(np.mean([one[key] for one in each])) for key in each[0]} | {
        "crps": crps(scaled[:, brain], real[brain]) / unit,
        "region_crps": crps(regional(scaled), regional(real)) / unit,
        "spread": float(np.sqrt(variance / np.mean(error**2))),
    }


def draws_of(model: ProbBBDM, example: Example, seed: int) -> np.ndarray:
    """Independent ones, with the runtime's noise."""
    shape, (count, *sides) = model.architecture, example.real.shape
    network, noise, made = network_of(shape), np.empty((DRAWS, shape.noise_planes, *sides), np.float32), []
    for at in range(count):
        window = Window(slice(at, at + 1), *(slice(0, side) for side in sides))
        for number, planes in enumerate(noise):
            Draw(seed * DRAWS + number, 0).fill(planes[None], example.slices, window, network)
        made.append(predict(model, shape, example, at, torch.from_numpy(noise)))
    return np.stack(made, axis=1)


def run_draws(trained: ProbBBDM, trial: Trial, budget: Budget) -> dict[str, Any]:
    examples, full = trial.examples(), trial.recipe
    untrained = with_new_drawer(trained, full.architecture).to(trial.device)

    def scored(model: ProbBBDM, steps: int) -> dict[str, Any]:
        rows = [draw_scores(one, draws_of(model, one, seed)) for seed, one in enumerate(examples)]
        return {"steps": steps, "scores": by_score(rows)}

    defaults = [draw_scores(one, default_images(untrained, full.architecture, one)[None]) for one in examples]
    variants = {"default image": {"steps": 0, "scores": by_score(defaults)}, "white noise": scored(untrained, 0)}
    recipes = {FULL: full, "1-step": full.with_architecture(draw_steps=1), "no-kl": replace(full, kl_weight=0.0)}
    with closing(Pool(trial.training, DEPTH, trial.device, trial.seed)) as pool:
        for name, recipe in recipes.items():
            torch.manual_seed(trial.seed)
            model = learn_draws(with_new_drawer(trained, recipe.architecture), pool, recipe, own := replace(budget))
            variants[name] = scored(model, own.steps)
    return {"settings": trial.settings() | {"budget": str(budget)}, "variants": variants}


def draw_tables(results: dict[str, Any]) -> str:
    return variant_tables(results, SCORES, STEPS, tested=("spectrum_gap", "crps", "region_crps"))


def draws(
    data: Annotated[Path, Argument(help="A folder that holds train/ and val/.")],
    out: Annotated[Path, Option(help=f"The folder for {RESULTS} and its tables.")],
    minutes: Annotated[float, Option(min=0.001, help="Of training for each variant.")] = 4,
    task: Annotated[str, Option(help="Such as t2-flair.")] = PAPER_TASKS[0].key,
    model: command.Model = None,
    device: command.Device = command.AUTO,
    seed: int = 0,
) -> None:
    """Train a model's draws anew in several ways, and score their realism and calibration."""
    check_output(out / RESULTS, overwrite=True)
    keep_freed_memory()
    trained, key = load_weights(model)[0], Task.from_key(task.lower()).key
    if key not in trained.architecture.tasks:
        raise InputError(f"the model has no task {key}; choose from {', '.join(trained.architecture.tasks)}")
    trial = Trial(data, draw_recipe(trained).with_architecture(tasks=(key,)), choose_device(device.value), seed)
    results = run_draws(trained, trial, Budget.of_minutes(minutes))
    save_results(out / RESULTS, results, tables := draw_tables(results))
    print(tables, end="")


def main(arguments: Sequence[str] | None = None) -> None:
    command.run(draws, arguments=arguments)


if __name__ == "__main__":
    main()
