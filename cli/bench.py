"""`ptrt bench`."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.cli.train import Device, Preset
from ptrt.runtime.core.errors import BackendUnavailable, InputError, require
from ptrt.runtime.core.files import check_output, write_bytes, write_json
from ptrt.runtime.core.threads import granted_threads


def bench(
    scan: Annotated[Path | None, Argument(help="[default: the demo brain]")] = None,
    model: options.Model = None,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="The chart goes beside it. [default: ptrt-bench-TIME.json]")
    ] = None,
    others: options.Others = None,
    source: options.Source = None,
    target: options.Target = None,
    device: Annotated[Device | None, Option(help="[default: the GPU if there is one]")] = None,
    rounds: Annotated[int, Option(min=1, help="Turns that each row is timed for.")] = 7,
    only: Annotated[list[str] | None, Option(metavar="ROW", help="Run this row, besides ptrt and torch-eager.")] = None,
    random_weights: Annotated[Preset | None, Option(help="Time this preset, untrained, in place of a bundle.")] = None,
    slices: Annotated[int | None, Option(min=1, help="Time only this many middle slices.")] = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    engines: options.Engines = None,
) -> None:
    """Time ptrt against each installed peer, on the same weights, with accuracy beside the times."""
    from ptrt.benchmarks import latency, presentation
    from ptrt.runtime.backends.cuda.driver import gpu_problem

    for module in ("torch", "onnx", "matplotlib"):
        require(module, "bench", "the benchmark")
    json = json or Path(time.strftime("ptrt-bench-%Y%m%d-%H%M%S.json"))
    chart = json.with_name(json.name.removesuffix(".json") + ".png")
    inputs = latency.Inputs.read(scan, options.further_scans(others), value_of(source))
    read = [file for given in (inputs.given, *(other for _, other in inputs.others)) for file in given.files]
    for path in (json, chart):
        check_output(path, overwrite=overwrite, inputs=read)
    if value_of(device) == "cuda" and (problem := gpu_problem()):
        raise BackendUnavailable(f"no usable GPU: {problem}; pass --device cpu")
    if model and random_weights:
        raise InputError("--model and --random-weights each name the model; give one")
    on_gpu, threads = value_of(device) != "cpu" and not gpu_problem(), threads or granted_threads()

    with tempfile.TemporaryDirectory() as scratch:
        if random_weights:
            from ptrt.benchmarks.random_model import random_bundle
            from ptrt.training.presets import PRESETS

            options.note(f"exporting the {random_weights.value} preset with random weights")
            model = random_bundle(PRESETS[random_weights.value], Path(scratch), threads)
        task, volume = latency.paper_slices(inputs, model, value_of(target), threads)
        if slices:
            first = max(0, (len(volume.mask) - slices) // 2)
            volume = volume.select(slice(first, first + slices))
        results = latency.benchmark(
            model,
            task,
            volume,
            threads=threads,
            on_gpu=on_gpu,
            rounds=rounds,
            only=only or [],
            engines=engines,
            say=options.note,
        )
        if not slices:
            results["array_to_array_ms"] = latency.array_to_array(
                inputs, model, task.target, threads=threads, on_gpu=on_gpu, engines=engines, rounds=rounds
            )
    results |= {"random_weights": bool(random_weights), **presentation.environment(on_gpu)}
    print(presentation.table(results))
    write_json(json, results)
    write_bytes(chart, presentation.chart(results))
    print(f"Wrote {json} and {chart}")
