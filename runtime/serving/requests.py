"""One request to the served model: the bytes of some scans in, those of an image and its report out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ptrt.runtime.core.errors import InputError, needing_memory
from ptrt.runtime.core.files import json_bytes
from ptrt.runtime.core.tasks import ENHANCED, UNENHANCED, contrast_named
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.synthesis import Timings
from ptrt.runtime.synthesizer import Synthesizer

INPUTS = {contrast.upper(): contrast for contrast in (*UNENHANCED, ENHANCED)}
"""The result lies on the grid of the first that a request has, unless it names another."""
IMAGE, REPORT = "IMAGE", "REPORT"
PARAMETERS = ("target", "grid")
MOST_BYTES = 2**28


def answer(synthesizer: Synthesizer, scans: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, bytes]:
    """`scans` holds each input's buffer. Its name declares its contrast, which the image must bear out."""
    if unknown := parameters.keys() - set(PARAMETERS):
        raise InputError(f"there is no parameter {min(unknown)[:40]!r}; choose from {', '.join(PARAMETERS)}")
    target, grid = (contrast_named(parameters.get(name)) for name in PARAMETERS)
    names = sorted((name for name in INPUTS if name in scans), key=lambda name: INPUTS[name] != grid)
    if not 0 < len(names) < len(INPUTS):
        raise InputError(f"give one, two or three of the inputs {', '.join(INPUTS)}")
    if grid not in (None, INPUTS[names[0]]):
        raise InputError(f"the grid is to be that of {str(grid).upper()}, which the request lacks")
    timings, sources = Timings(), []
    for name in names:
        if (size := memoryview(scans[name]).nbytes) > MOST_BYTES:
            raise InputError(f"{name}: {size:,} bytes are over the limit of {MOST_BYTES:,}; compress or crop it")
        with timings.of("read"), needing_memory(name):
            sources.append(replace(read_source(memoryview(scans[name]), name=name), named=INPUTS[name]))
    job = synthesizer.prepare(sources[0], others=[(None, source) for source in sources[1:]], timings=timings)
    if (task := job.task(target, synthesizer.bundle.network)) not in synthesizer.bundle.network.tasks:
        raise InputError(f"the served model has no {task} task; give other inputs, or another target")
    result = synthesizer.finish(job, target=target)
    return {IMAGE: result.to_bytes(), REPORT: json_bytes(result.report())}


def for_a_client(error: InputError) -> str:
    """One line, with no remedy that only the command line has."""
    line = " ".join(str(error).splitlines()).replace("--to", "the parameter target")
    cause, _, remedy = line.rpartition("; ")
    return cause if cause and "--" in remedy else line
