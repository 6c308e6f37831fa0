"""Train each ablation and baseline for the same number of steps, and score it on whole held-out volumes."""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ptrt.benchmarks.ablation_tables import ablation_tables
from ptrt.benchmarks.held_out import SAMPLES, load_cases, predict, score
from ptrt.benchmarks.paired_results import by_score, save_results
from ptrt.benchmarks.variants import Variant, train_variant, variants_of
from ptrt.evaluation.metrics import Scores
from ptrt.runtime.core.errors import Refusal
from ptrt.runtime.core.files import check_output, write_bytes
from ptrt.runtime.core.tasks import PAPER_TASKS
from ptrt.runtime.core.threads import granted_threads
from ptrt.training.loop import choose_device
from ptrt.training.pool import Pool
from ptrt.training.presets import PRESETS
from ptrt.training.subjects import DEPTH, split_subjects

RESULTS = "ablations.json"
MAX_SCORING_THREADS = 6  # more would hold up the training thread, which shares the interpreter lock


def run_ablations(
    data: Path, out: Path, variants: Mapping[str, Variant], steps: int, device: torch.device, seed: int = 0
) -> dict[str, Any]:
    """Writes to `out` after each variant. Other variants that were saved there with the same settings are kept."""
    started, recipe = time.monotonic(), next(iter(variants.values())).recipe
    check_output(out / RESULTS, overwrite=True)
    split, batch = split_subjects(data, recipe.split), recipe.batch if device.type == "cuda" else recipe.cpu_batch
    settings = {
        "steps": steps,
        "batch": batch,
        "seed": seed,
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


def _failure(error: Exception) -> dict[str, Any]:
    traceback.print_exception(error, limit=-6)
    return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def main(arguments: Sequence[str] | None = None) -> int:
    variants = variants_of(PRESETS["small"])
    parser = argparse.ArgumentParser(prog="python -m ptrt.benchmarks.ablations", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder that holds train/ and val/")
    parser.add_argument("--out", type=Path, help=f"the folder for {RESULTS} and its tables")
    parser.add_argument("--steps", type=int, default=1000, help="training steps for each variant")
    parser.add_argument("--width", type=float, default=1.0, help="multiply every network's channel counts")
    parser.add_argument("--variants", nargs="+", choices=list(variants), default=list(variants))
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--table", type=Path, metavar="JSON", help="only print the tables of saved results")
    options = parser.parse_args(arguments)
    if not options.table and (not options.data or not options.out or options.steps < 1):
        parser.error("give DATA, --out and at least one step, or --table")
    try:
        if options.table:
            results = json.loads(options.table.read_bytes())
        else:
            variants = variants_of(PRESETS["small"].scaled(options.width))
            chosen, device = {name: variants[name] for name in options.variants}, choose_device(options.device)
            results = run_ablations(options.data, options.out, chosen, options.steps, device, options.seed)
    except (Refusal, OSError, json.JSONDecodeError) as error:
        parser.error(str(error))
    print(ablation_tables(results), end="")
    return 3 if any("error" in variant for variant in results["variants"].values()) else 0


if __name__ == "__main__":
    sys.exit(main())
