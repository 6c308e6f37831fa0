"""A benchmark's results as a table, a chart and a record of the machine."""

import platform
from contextlib import closing, suppress
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any

from ptrt.benchmarks.contenders import OURS
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.core.tasks import Task

LIBRARIES = ("ptrt", "numpy", "torch", "triton", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt")
COLUMNS = {
    "name": "row",
    "runs": "runs",
    "batch": "batch",
    "median_ms": "median ms",
    "p95_ms": "p95 ms",
    "slice_ms": "slice ms",
    "copy_in_ms": "in ms",
    "compute_ms": "compute ms",
    "copy_out_ms": "out ms",
    "peak_memory_mb": "host MB",
    "gpu_memory_mb": "GPU MB",
    "agreement_db": "dB",
    "startup_s": "start-up s",
}


def environment(on_gpu: bool) -> dict[str, Any]:
    hardware = {"cpu": platform.processor() or platform.machine(), "system": platform.system()}
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        hardware["cpu"] = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    if on_gpu:
        with closing(Gpu()) as gpu:
            hardware |= {"gpu": gpu.name, "cuda_driver": str(gpu.call("cuDriverGetVersion"))}
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {"hardware": hardware, "versions": versions}


def title(results: dict[str, Any]) -> str:
    count, height, width = results["slices"]
    device = results["hardware"].get("gpu", results["hardware"]["cpu"])
    weights = ", RANDOM WEIGHTS" if results["random_weights"] else ""
    work = f"{Task.from_key(results['task'])}, {count} slices of {height} x {width}"
    return f"Network time for {work}, {device}, {results['threads']} threads{weights}"


def headline(results: dict[str, Any]) -> str:
    wording = {
        "eager": "{ratio}x PyTorch eager FP32",
        "fastest_peer": "{ratio}x the fastest peer ({name}); both ratios include skipping the background",
        "fastest_cropped_peer": "{ratio}x the fastest peer given the same crop ({name})",
        "same_pixels": "{ratio}x that peer when ptrt, too, computes the crop's empty corners",
    }
    return "ptrt is " + ";\n".join(wording[label].format(**entry) for label, entry in results["speedups"].items())


def table(results: dict[str, Any]) -> str:
    rows = sorted(results["rows"], key=lambda row: row["median_ms"])
    shown = [key for key in COLUMNS if any(row.get(key) is not None for row in rows)]
    cells = [[COLUMNS[key] for key in shown], *([str(row.get(key, "-")) for key in shown] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(line)) for line in cells]
    skipped = [f"not run: {name}: {reason}" for name, reason in results["skipped"].items()]
    stages = ", ".join(f"{stage} {time} ms" for stage, time in results.get("array_to_array_ms", {}).items())
    whole = [f"ptrt, array to array: {stages}"] if stages else []
    return "\n".join([title(results), "", *lines, "", *skipped, *whole, headline(results)])


def chart(results: dict[str, Any]) -> bytes:
    from matplotlib.figure import Figure

    rows = sorted(results["rows"], key=lambda row: -row["median_ms"])
    figure = Figure(figsize=(9, 1.8 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#d1495b" if row["name"].startswith(OURS) else "#8d99ae" for row in rows]
    bars = axes.barh([row["name"] for row in rows], [row["median_ms"] for row in rows], color=colours)
    axes.bar_label(bars, [f" {row['median_ms']:.4g} ms, {row['agreement_db']:.0f} dB" for row in rows], fontsize=9)
    axes.set_xlabel(f"median ms per volume; dB is agreement with PyTorch\n{headline(results)}", fontsize=9)
    axes.set_title(title(results), fontsize=11, wrap=True)
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    encoded = BytesIO()
    figure.savefig(encoded, format="png", dpi=110)
    return encoded.getvalue()
