"""`ptrt build`."""

import sys
from enum import Enum
from typing import Annotated

from typer import Option

from ptrt.cli.options import Engines, Model, Source, Target, value_of
from ptrt.runtime.backends.registry import BACKENDS
from ptrt.runtime.core.errors import BundleError

EnginePrecision = Enum("EnginePrecision", {name: name for name in BACKENDS["tensorrt"].kinds})  # type: ignore[misc]


def build(
    model: Model = None,
    precision: Annotated[EnginePrecision | None, Option(case_sensitive=False, help="[default: fp16]")] = None,
    arch: Annotated[
        str | None, Option(metavar="sm_86", help="Build for another machine's GPU, with TensorRT-RTX. Needs no GPU.")
    ] = None,
    engines: Engines = None,
    source: Source = None,
    target: Target = None,
) -> None:
    """Build TensorRT engines now, and not on first use. --from and --to narrow it to some tasks."""
    from ptrt.runtime.backends.cuda.prebuild import build_engines
    from ptrt.runtime.bundle.manifest import Bundle

    bundle = Bundle(model)
    known = bundle.network.tasks
    sources = source and (value_of(source),)
    tasks = [task for task in known if sources in (None, task.sources) and value_of(target) in (None, task.target)]
    if not tasks:
        raise BundleError(f"{bundle.folder}: has no such task; choose from {', '.join(map(str, known))}")
    built = build_engines(
        bundle,
        precision=value_of(precision) or "fp16",
        arch=arch and arch.lower(),
        engines=engines,
        tasks=tasks,
        notify=lambda message: print(message, file=sys.stderr),
    )
    for graph, path, probe_db in built:
        proof = "not run yet" if probe_db is None else f"probe {probe_db:.1f} dB"
        print(f"{graph.name:28} {proof:14} {path}")
