"""Train each ablation and rival for the same time, and score it on held-out subjects."""

import json
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.ablation_tables import ablation_tables
from ptrt.benchmarks.held_out import Trial, default_images, score
from ptrt.benchmarks.paired_results import by_score, save_results
from ptrt.benchmarks.variants import FULL, Variant, common_recipe, train_variant, variants_of
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import check_output
from ptrt.runtime.core.tasks import PAPER_TASKS, Task
from ptrt.training.budget import Budget
from ptrt.training.loop import choose_device
from ptrt.training.memory import keep_freed_memory
from ptrt.training.pool import Pool
from ptrt.training.subjects import DEPTH

RESULTS = "ablations.json"
MINUTES = 4.0


def run_ablations(trial: Trial, out: Path, variants: Mapping[str, Variant], budget: Budget) -> dict[str, Any]:
    """Writes to `out` after each variant. Other variants that were saved there with the same settings are kept."""
    started = time.monotonic()
    check_output(out / RESULTS, overwrite=True)
    settings = trial.settings() | {"budget": str(budget), "encoder": repr(trial.recipe.architecture.encoder)}
    earlier = json.loads((out / RESULTS).read_bytes()) if (out / RESULTS).exists() else {}
    results = earlier if earlier.get("settings") == settings else {"settings": settings, "variants": {}}
    examples = trial.examples()
    with closing(Pool(trial.training, DEPTH, trial.device, trial.seed)) as pool:
        for name, variant in variants.items():
            try:
                model, facts = train_variant(variant, pool, replace(budget), trial.seed)
                shape = variant.recipe.architecture
                facts["scores"] = by_score([score(one, default_images(model, shape, one)) for one in examples])
            except Exception as error:  # one variant's failure must not cost the others
                facts = _failure(error)
            results["variants"][name] = facts
            save_results(out / RESULTS, results, ablation_tables(results))
            outcome = facts.get("error") or f"took {facts['steps']} steps"
            print(f"{time.monotonic() - started:4.0f} s  {name}: {outcome}", file=sys.stderr, flush=True)
    return results


def _failure(error: Exception) -> dict[str, Any]:
    traceback.print_exception(error, limit=-6)
    return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}


def ablations(
    data: Annotated[Path | None, Argument(help="A folder that holds train/ and val/.")] = None,
    out: Annotated[Path | None, Option(help=f"The folder for {RESULTS} and its tables.")] = None,
    minutes: Annotated[float | None, Option(min=0.001, help=f"For each variant. [default: {MINUTES}]")] = None,
    steps: Annotated[int | None, Option(min=1, help="Give each so many steps instead, whatever they take.")] = None,
    task: Annotated[str, Option(help="With one source, such as t2-flair.")] = PAPER_TASKS[0].key,
    width: Annotated[float, Option(min=0.01, help="Multiply every network's channel counts.")] = 0.5,
    variants: Annotated[list[str] | None, Option(metavar="NAME...", help="[default: all]")] = None,
    device: command.Device = command.AUTO,
    seed: int = 0,
    table: Annotated[Path | None, Option(metavar="JSON", help="Only print the tables of saved results.")] = None,
) -> None:
    """Train each ablation and rival for the same time, and score it on held-out subjects."""
    if table:
        results, tables = command.read_results(table, ablation_tables)
    elif data and out:
        if len((chosen_task := Task.from_key(task.lower())).sources) > 1 or (minutes and steps):
            raise InputError("give a task with one source, and either --minutes or --steps")
        known = variants_of(common_recipe(width), chosen_task, width)
        if unknown := set(variants or ()) - known.keys():
            raise InputError(f"there is no variant {min(unknown)}; choose from {', '.join(known)}")
        chosen = {name: known[name] for name in variants or known}
        keep_freed_memory()
        trial = Trial(data, known[FULL].recipe, choose_device(device.value), seed)
        results = run_ablations(trial, out, chosen, Budget(steps) if steps else Budget.of_minutes(minutes or MINUTES))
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
