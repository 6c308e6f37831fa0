"""`ptrt export` and `ptrt calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ptrt.cli import options
from ptrt.runtime.core.errors import require
from ptrt.runtime.core.threads import granted_threads

if TYPE_CHECKING:
    from ptrt.runtime.bundle.manifest import Bundle


def require_training_libraries(purpose: str) -> None:
    for module in ("torch", "onnx", "onnxscript", "scipy"):
        require(module, "train", purpose)


def export(
    run: Annotated[Path | None, Argument(help="A run folder or a bundle. [default: the bundled weights]")] = None,
    out: Annotated[Path, Option(metavar="BUNDLE", help="The bundle folder to write.")] = Path("ptrt-model"),
    steps: Annotated[int | None, Option(min=1, max=50, help="Sampler steps. [default: as trained]")] = None,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    engines: options.Engines = None,
) -> None:
    """Make a bundle of FP32 and FP16 ONNX graphs, checked against PyTorch, and TensorRT engines if it can."""
    require_training_libraries("export")
    from ptrt.export import exporter

    bundle = exporter.export(run, out, steps=steps, overwrite=overwrite, threads=threads or granted_threads())
    _build_engines_if_possible(bundle, engines)
    print(f"Wrote {bundle.folder}. For INT8: ptrt calibrate {bundle.folder} DATA")


def _build_engines_if_possible(bundle: "Bundle", engines: Path | None) -> None:
    from ptrt.runtime.backends.cuda.prebuild import build_engines, tensorrt_can_build

    if reason := tensorrt_can_build():
        print(f"No TensorRT engines were built: {reason}")
        return
    for graph, path, probe_db in build_engines(bundle, engines=engines, notify=options.note):
        print(f"{graph.name:28} engine agrees with PyTorch to {probe_db:.1f} dB: {path}")


def calibrate(
    bundle: Annotated[Path, Argument(help="The bundle to add INT8 graphs to.")],
    data: Annotated[Path, Argument(help="Subjects with real, aligned contrasts, as for `ptrt train`.")],
    threads: options.Threads = None,
) -> None:
    """Add INT8 graphs, admitting each only if it passes the accuracy gate on scans it has not seen."""
    require_training_libraries("calibration")
    from ptrt.calibration import calibrator

    calibrator.calibrate(bundle, data, threads=threads or granted_threads())
    print(f"Updated {bundle}")
