"""`ptrt verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ptrt.cli import options
from ptrt.cli.options import value_of
from ptrt.runtime.core.errors import AccuracyError
from ptrt.runtime.core.threads import granted_threads


def verify(
    scans: Annotated[list[Path] | None, Argument(metavar="[SCAN]...", help="[default: the bundle's probe]")] = None,
    model: options.Model = None,
    profile: options.Profile = None,
    backend: options.Backend = None,
    source: options.Source = None,
    target: options.Target = None,
    threads: options.Threads = None,
    engines: options.Engines = None,
) -> None:
    """Report the latency of every available back end, and its accuracy against PyTorch."""
    from ptrt.runtime.backends.base import Settings
    from ptrt.runtime.checks import verification

    checks = verification.verify(
        scans or [],
        model,
        profile=profile,
        backend=None if value_of(backend) == "auto" else value_of(backend),
        source=value_of(source),
        target=value_of(target),
        settings=lambda precision: Settings(precision, threads or granted_threads(), None, engines, options.note),
        notify=options.note,
    )
    failures, heading = 0, None
    for check in checks:
        if heading != (heading := f"\n{check.case}, {check.task}"):
            print(heading, f"  {'back end':16} {'network time':>12} {'agreement':>10} {'max error':>10}", sep="\n")
        print(
            f"  {check.backend:11} {check.precision} {check.milliseconds:9.1f} ms {check.agreement.decibels:7.1f} dB",
            f"{check.agreement.max_error:10.2%} ",
            f"FAILED: {check.failure}" if check.failure else "ok",
        )
        failures += check.failure is not None
    if failures:
        raise AccuracyError(f"{failures} checks failed; do not use those back ends on this machine")
