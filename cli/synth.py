"""`ptrt synth`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.cli.startup import import_lean
from ptrt.runtime.errors import OutputError
from ptrt.runtime.files import atomic_file, check_output, json_bytes

if TYPE_CHECKING:
    from ptrt.runtime import Synthesis


def synth(
    scan: Annotated[Path, Argument(metavar="IN", help="A NIfTI or MGZ file, or a DICOM series folder.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A .nii.gz or .nii file; for DICOM input, also a folder.")],
    source: options.Source = None,
    target: options.Target = None,
    model: options.Model = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="A brain mask on the scan's grid.")] = None,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    report: Annotated[Path | None, Option(metavar="FILE.json", help="Write the settings and timings.")] = None,
    preview: Annotated[Path | None, Option(metavar="FILE.png", help="Write a before-and-after picture.")] = None,
    engines: options.Engines = None,
) -> None:
    """Synthesise one contrast from another."""
    import_lean()
    from ptrt.runtime import Synthesizer
    from ptrt.runtime.nifti_writing import deviation_path
    from ptrt.runtime.sources import Source, read_source
    from ptrt.runtime.synthesis import Timings, check_destination

    timings = Timings()

    def read() -> Source:
        with timings.of("read"):
            return read_source(scan, mask)

    with ExitStack() as stack:
        reading = stack.enter_context(ThreadPoolExecutor(1)).submit(read)  # while the model loads
        with timings.of("load"):
            settings = {"precision": value_of(precision), "threads": threads, "engines": engines}
            synthesizer = Synthesizer(model, backend=value_of(backend) or "auto", notify=options.note, **settings)
        stack.enter_context(synthesizer)
        given = reading.result()
        taken = [path.resolve() for path in check_destination(out, given, samples is not None, overwrite)]
        for path in filter(None, (report, preview)):
            check_output(path, overwrite=overwrite, inputs=given.files)
            if any(path.resolve().is_relative_to(other) or other.is_relative_to(path.resolve()) for other in taken):
                raise OutputError(f"{path}: another output goes there too; choose another name")
            taken.append(path.resolve())

        job = synthesizer.prepare(given, source=value_of(source), target=value_of(target), timings=timings)
        result = synthesizer.finish(job, samples=samples, seed=seed)
        if preview:
            stack.enter_context(atomic_file(preview)).write_bytes(result.preview())
        if report:  # tried before the image is written, so that a failure leaves neither
            staged_report = stack.enter_context(atomic_file(report))
            staged_report.write_bytes(json_bytes(result.report()))
        written = result.save(out, overwrite=overwrite)
        if report:
            staged_report.write_bytes(json_bytes(result.report()))
    if samples is None and (older := deviation_path(out)).exists():
        options.note(f"{older} is from an earlier run, and does not describe this image")
    for note in result.notes:
        options.note(note)
    print(summary(result), f"Wrote {' and '.join(map(str, written))}", sep="\n")


def summary(result: "Synthesis") -> str:
    basis = {"given": "as given", "name": "by its name", "image": "by the image"}[result.source_basis]
    stages = ", ".join(f"{stage} {1000 * seconds:.0f} ms" for stage, seconds in result.timings.items())
    return (
        f"Task       {result.source.upper()} -> {result.target.upper()} (source {basis}), {result.steps} steps\n"
        f"Back end   {result.backend}, {result.precision}, on {result.device}\n"
        f"Agreement  {result.agreement_db:.1f} dB with PyTorch in the bundle's record, "
        f"{result.probe_db:.1f} dB on its probe here\n"
        f"Latency    {stages}"
    )
