"""`ptrt synth`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.cli.startup import import_lean
from ptrt.cli.text import printable
from ptrt.runtime.core.choices import has_spread
from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.core.tasks import CONTRASTS, display

if TYPE_CHECKING:
    from ptrt.runtime import Synthesis


def synth(
    scan: Annotated[Path, Argument(metavar="IN", help="A scan, a DICOM series, or a folder with one exam.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A .nii.gz or .nii file; for DICOM input, also a folder.")],
    others: options.Others = None,
    source: options.Source = None,
    target: options.Target = None,
    model: options.Model = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    precision: options.Precision = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="A brain mask on the scan's grid.")] = None,
    sd: options.Sd = False,
    samples: options.Samples = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    report: Annotated[Path | None, Option(metavar="FILE.json", help="Write the settings and timings.")] = None,
    preview: Annotated[Path | None, Option(metavar="FILE.png", help="Write a before-and-after picture.")] = None,
    engines: options.Engines = None,
) -> None:
    """Synthesise a contrast from one or more others. The result lies on IN's grid, or an exam's first source's."""
    import_lean()
    from ptrt.runtime import Synthesizer
    from ptrt.runtime.formats.nifti_writing import deviation_path
    from ptrt.runtime.synthesis import Timings, check_destination
    from ptrt.runtime.synthesizer import Reading, is_folder, read_sources

    timings, scans = Timings(), options.further_scans(others)

    def read_files() -> Reading:
        with timings.of("read"):
            return Reading(*read_sources(scan, mask, scans), value_of(source), value_of(target))

    with ExitStack() as stack:
        # Files are read while the model loads. Choosing among a folder's scans needs the model.
        reading = None if is_folder(scan) else stack.enter_context(ThreadPoolExecutor(1)).submit(read_files)
        with timings.of("load"):
            settings = {
                "precision": value_of(precision),
                "threads": threads,
                "engines": engines,
                "profile": profile,
                "scans": 1,
            }
            synthesizer = Synthesizer(model, backend=value_of(backend) or "auto", notify=options.note, **settings)
        stack.enter_context(synthesizer)
        if reading:
            read = reading.result()
        else:
            with timings.of("read"):
                read = synthesizer.read(scan, others=scans, source=value_of(source), target=value_of(target), mask=mask)
        sources, extras = [read.given, *(other for _, other in read.others)], list(filter(None, (report, preview)))
        # Before the work, so that a bad name costs no time.
        check_destination(out, sources, synthesizer.bundle.files, sd or has_spread(samples), overwrite, extras)
        job = synthesizer.prepare(read.given, others=read.others, source=read.source, timings=timings)
        if target is None:
            check_name_fits(out, job.sources, job.task(read.target, synthesizer.bundle.network).target)
        result = synthesizer.finish(job, target=read.target, sd=sd, samples=samples, seed=seed)
        written = result.save(out, overwrite=overwrite, report=report, preview=preview)
    if result.deviation is None and (older := deviation_path(out)).exists():
        options.note(f"{older} is from an earlier run, and does not describe this image")
    for note in result.notes:
        options.note(note)
    print(summary(result), f"Wrote {' and '.join(map(str, written))}", sep="\n")


def check_name_fits(out: Path, sources: tuple[str, ...], default: str) -> None:
    """An output that is named after a source is taken to be named after that file."""
    from ptrt.runtime.formats.names import parse_name

    if (named := parse_name(out).kind) in CONTRASTS and named not in (default, *sources):
        raise OutputError(f"{out}: is named {display(named)}, but would hold {display(default)}; pass --to {named}")


def summary(result: "Synthesis") -> str:
    basis = {"given": "as given", "name": "by its name", "image": "by the image"}[result.source_basis]
    stages = ", ".join(f"{stage} {1000 * seconds:.0f} ms" for stage, seconds in result.timings.items())
    sources = " + ".join(map(display, result.sources))
    profile = f", with {printable(str(result.profile))}" * result.adapted
    return (
        f"Task       {sources} -> {display(result.target)} (source {basis}), {result.steps} steps{profile}\n"
        f"Back end   {result.backend}, {result.precision}, on {result.device}\n"
        f"Agreement  {result.agreement_db:.1f} dB with PyTorch in the bundle's record, "
        f"{result.probe_db:.1f} dB on its probe here\n"
        f"Latency    {stages}"
    )
