"""Train each ablation and baseline for the same number of steps, and score it on whole held-out volumes."""

import json
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Exit, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.ablation_tables import ablation_tables
from ptrt.benchmarks.held_out import SAMPLES, load_cases, predict, score
from ptrt.benchmarks.paired_results import by_score, save_results
from ptrt.benchmarks.variants import Variant, train_variant, variants_of
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import PAPER_TASKS, UNENHANCED
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.imaging.comparison import Scores
from ptrt.training.loop import choose_device
from ptrt.training.pool import Pool
from ptrt.training.presets import PRESETS
from ptrt.training.subjects import DEPTH, Split, split_subjects

RESULTS = "ablations.json"
MAX_SCORING_THREADS = 6  # more would hold up the training thread, which shares the interpreter lock


def run_ablations(
    data: Path, out: Path, variants: Mapping[str, Variant], steps: int, device: torch.device, seed: int = 0
) -> dict[str, Any]:
    """Writes to `out` after each variant. Other variants that were saved there with the same settings are kept."""
    started, recipe = time.monotonic(), next(iter(variants.values())).recipe
    check_output(out / RESULTS, overwrite=True)
    split, batch = _complete_split(data, recipe.split), recipe.batch if device.type == "cuda" else recipe.cpu_batch
    settings = {
        "steps": steps,
        "batch": batch,
        "seed": seed,
        "tasks": list(recipe.architecture.tasks),
        "guide_width": recipe.architecture.guide_width,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "training_subjects": len(split.training),
        "subjects": [subject.name for subject in split.validation],
    }
    earlier = json.loads((out / RESULTS).read_bytes()) if (out / RESULTS).exists() else {}
    results = earlier if earlier.get("settings") == settings else {"settings": settings, "variants": {}}

    def record(name: str, facts: dict[str, Any], scoring: list[Future[Scores]]) -> None:
        try:
            if scores := [future.result() for future in scoring]:
                count = len(PAPER_TASKS)
                facts["scores"] = {task.key: by_score(scores[at::count]) for at, task in enumerate(PAPER_TASKS)}
        except Exception as error:
            facts = _failure(error)
        results["variants"][name] = facts
        save_results(out / RESULTS, results)
        write_bytes((out / RESULTS).with_suffix(".md"), ablation_tables(results).encode())
        outcome = facts.get("error") or f"trained in {facts['seconds']} s"
        print(f"{time.monotonic() - started:4.0f} s  {name}: {outcome}", file=sys.stderr, flush=True)

    workers = ThreadPoolExecutor(min(MAX_SCORING_THREADS, granted_threads()))
    with workers, ThreadPoolExecutor(1) as recorder:
        loading = workers.map(lambda subject: load_cases(subject, recipe.architecture), split.validation)
        with closing(Pool(split.training, DEPTH, device, seed)) as pool:
            cases, records = [case for subject in loading for case in subject], []
            for name, variant in variants.items():
                shape, samples = variant.recipe.architecture, SAMPLES * variant.sampled
                try:
                    model, facts = train_variant(variant, pool, steps, batch, seed)
                    scoring = [workers.submit(score, case, predict(model, shape, case, samples)) for case in cases]
                except Exception as error:  # one variant's failure must not cost the others
                    facts, scoring = _failure(error), []
                records.append(recorder.submit(record, name, facts, scoring))
        for written in records:
            written.result()
    return results


def _complete_split(data: Path, shares: tuple[float, float]) -> Split:
    """Paired tests need every task of every subject."""
    split = split_subjects(data, shares, list(PAPER_TASKS))
    training, validation = (
        [subject for subject in part if subject.scans.keys() >= set(UNENHANCED)]
        for part in (split.training, split.validation)
    )
    if not training or not validation:
        raise InputError(f"{data}: needs a subject to train on and one to score, each with T1, T2 and FLAIR")
    return replace(split, training=training, validation=validation)


def _failure(error: Exception) -> dict[str, Any]:
    traceback.print_exception(error, limit=-6)
    return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def ablations(
    data: Annotated[Path | None, Argument(help="A folder that holds train/ and val/.")] = None,
    out: Annotated[Path | None, Option(help=f"The folder for {RESULTS} and its tables.")] = None,
    steps: Annotated[int, Option(min=1, help="Training steps for each variant.")] = 1000,
    width: Annotated[float, Option(min=0.01, help="Multiply every network's channel counts.")] = 1.0,
    variants: Annotated[list[str] | None, Option(metavar="NAME...", help="[default: all]")] = None,
    device: command.Device = command.AUTO,
    seed: int = 0,
    table: Annotated[Path | None, Option(metavar="JSON", help="Only print the tables of saved results.")] = None,
) -> None:
    """Train each ablation and baseline for the same number of steps, and score it on whole held-out volumes."""
    if table:
        results, tables = command.read_results(table, ablation_tables)
    elif data and out:
        known = variants_of(PRESETS["small"].scaled(width))
        if unknown := set(variants or ()) - known.keys():
            raise InputError(f"there is no variant {min(unknown)}; choose from {', '.join(known)}")
        chosen = {name: known[name] for name in variants or known}
        results = run_ablations(data, out, chosen, steps, choose_device(device.value), seed)
        tables = ablation_tables(results)
    else:
        raise InputError("give DATA and --out, or --table")
    print(tables, end="")
    if any("error" in variant for variant in results["variants"].values()):
        raise Exit(command.SOME_FAILED)


def main(arguments: Sequence[str] | None = None) -> None:
    command.run(ablations, arguments=arguments, lists=["--variants"])


if __name__ == "__main__":
    main()
