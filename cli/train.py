"""`ptrt train`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ptrt.cli.options import Source, Target, Threads, value_of
from ptrt.runtime.core.errors import InputError, require
from ptrt.runtime.core.tasks import DEFAULT_TARGET, Task
from ptrt.runtime.core.threads import granted_threads

Preset = Enum("Preset", {name: name for name in ("small", "base", "paper")})  # type: ignore[misc]
Device = Enum("Device", {name: name for name in ("auto", "cpu", "cuda")})  # type: ignore[misc]


def train(
    data: Annotated[Path, Argument(help="BraTS subject folders, or train/ and val/ folders of them.")],
    out: Annotated[Path, Option(help="The run folder.")],
    preset: Annotated[Preset | None, Option(help="The network and its recipe. [default: small]")] = None,
    minutes: Annotated[float | None, Option(min=0.001, help="Train for this long, from now.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Train for this many optimiser steps, from now.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    fine_tune: Annotated[
        Path | None, Option(metavar="MODEL", help="Start from this run, checkpoint or bundle, or from `bundled`.")
    ] = None,
    width: Annotated[float | None, Option(min=0.01, max=4, help="Multiply the preset's channel counts.")] = None,
    source: Source = None,
    target: Target = None,
    device: Annotated[Device | None, Option(help="[default: auto]")] = None,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    threads: Threads = None,
) -> None:
    """Train a model on every task that the subjects have the contrasts for. With --from, it learns that one task."""
    require("torch", "train", "training").set_num_threads(threads or granted_threads())
    from ptrt.runtime.bundle.manifest import BUNDLED
    from ptrt.training import loop
    from ptrt.training.presets import PRESETS

    recipe = PRESETS[value_of(preset) or "small"].scaled(width or 1)
    if target and value_of(source) in (None, value_of(target)):
        raise InputError("--to needs --from, with another contrast")
    if source:
        recipe = recipe.with_architecture(
            tasks=(Task((value_of(source),), value_of(target) or DEFAULT_TARGET[value_of(source)]).key,)
        )
    if fine_tune and resume:
        raise InputError("--fine-tune starts a run; leave it out to resume one")
    if fine_tune:
        recipe = recipe.for_fine_tuning()
    if resume and (preset or width or source):
        loop.check_same_model(out, recipe)
    loop.train(
        data,
        out,
        None if resume else recipe,
        start_from=BUNDLED if fine_tune == Path("bundled") and not fine_tune.exists() else fine_tune,
        minutes=minutes,
        steps=steps,
        device=value_of(device) or "auto",
        seed=seed,
    )
    print(f"Next: ptrt export {out}")
