"""`ptrt build`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.runtime.core.errors import BundleError, InputError


def build(
    model: options.Model = None,
    profile: options.Profile = None,
    precision: options.Precision = None,
    arch: Annotated[
        str | None, Option(metavar="sm_86", help="Build for another machine's GPU, with TensorRT-RTX. Needs no GPU.")
    ] = None,
    engines: options.Engines = None,
    source: options.Source = None,
    target: options.Target = None,
    triton: Annotated[
        Path | None, Option(metavar="DIR", help="Write a model repository for Triton Inference Server instead.")
    ] = None,
    instances: Annotated[
        int | None, Option(min=1, max=64, help="With --triton: processes for each device. [default: 2]")
    ] = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Build TensorRT engines now, and not on first use. --from and --to narrow it to some tasks."""
    if triton is None and (instances or backend or threads or overwrite):
        raise InputError("--instances, --backend, --threads and --overwrite go with --triton DIR")
    if triton is not None and (arch or source or target):
        raise InputError("--triton serves every task, and builds no engine; leave out --arch, --from and --to")
    if triton is not None:
        from ptrt.runtime.serving.repository import server_options, write_repository

        chosen = {"backend": value_of(backend) or "auto", "precision": value_of(precision), "threads": threads}
        written = write_repository(
            triton,
            model=model,
            profile=profile,
            engines=engines,
            instances=instances or 2,
            overwrite=overwrite,
            **chosen,
        )
        start = shlex.join(["tritonserver", f"--model-repository={triton}", *server_options()])
        return print(f"Wrote {written}. Serve it with", start, sep="\n")

    from ptrt.runtime.backends.cuda.prebuild import build_engines
    from ptrt.runtime.bundle.profiles import open_bundle

    bundle = open_bundle(model, profile)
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
