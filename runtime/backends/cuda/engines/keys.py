"""All that an engine depends on, and the name under which it is therefore cached."""

import hashlib
import json
import platform
from typing import Any, NamedTuple

from ptrt.runtime.backends.cuda.engines.library import Library
from ptrt.runtime.bundle.graphs import FP16, TENSOR_FILES, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.network import Network
from ptrt.runtime.imaging.slices import MAX_SIDE, SIDE_MULTIPLE

BUILDER_REVISION = 2  # raise it when a builder setting changes, so that older engines are not found
TYPICAL_SIDES = (192, 160)  # a brain at 1 mm, cropped
MIB = 2**20

Shape = tuple[int, int, int, int]


class Target(NamedTuple):
    """The GPU that an engine is for."""

    arch: str
    """Such as sm_86."""
    device: str | None = None
    """Its name. None when building ahead of time."""

    @classmethod
    def of(cls, gpu: Any) -> "Target":
        return cls("sm_{}{}".format(*gpu.capability), gpu.name)


class Profile(NamedTuple):
    """One optimisation profile that covers every bucket."""

    inputs: dict[str, tuple[Shape, Shape, Shape]]
    """The smallest, best and largest shape of each."""
    workspace: int
    """Bytes. At the default batch, the lanes together stay within 2 GiB, which leaves room on a GPU with 4 GB."""

    @classmethod
    def of(cls, network: Network, graph: Graph, batch: int) -> "Profile":
        channels = network.input_planes(graph.task, graph.noisy)
        inputs = {
            name: (
                (1, count, SIDE_MULTIPLE, SIDE_MULTIPLE),
                (batch, count, *TYPICAL_SIDES),
                (batch, count, MAX_SIDE, MAX_SIDE),
            )
            for name, count in channels.items()
        }
        return cls(inputs, batch * (32 if network.croppable else 1024) * MIB)


def is_refittable(library: Library, bundle: Bundle, graph: Graph) -> bool:
    """INT8 scales are built into the choice of kernels, and TensorRT-RTX builds no refittable engine without a GPU."""
    return graph.kind == FP16 and not library.is_rtx and "row" in bundle.plain.measured(graph)


def built_from(library: Library, bundle: Bundle, graph: Graph) -> tuple[Bundle, Graph]:
    """Tasks that share a template share its engine, where that can be refitted. So do a profile's."""
    if is_refittable(library, bundle, graph):
        return bundle.plain, bundle.template(graph)
    return bundle if graph.task in bundle.overlay.tasks else bundle.plain, graph


def engine_name(library: Library, target: Target, bundle: Bundle, graph: Graph, profile: Profile) -> str:
    bundle, graph = built_from(library, bundle, graph)
    template = bundle.template(graph)
    hashes = [bundle.manifest["files"].get(name) for name in (template.file, template.table, TENSOR_FILES[graph.kind])]
    hashes += [bundle.overlay.hash] * bool(bundle.overlay.tasks)
    # TensorRT-RTX compiles its kernels on the machine that runs them, so its plans need only the architecture.
    machine = None if library.is_rtx else _machine(target)
    digest = _digest(BUILDER_REVISION, library.title, target.arch, machine, graph.name, hashes, profile)
    return f"{graph.name}.{target.arch}.{digest}.engine"


def timings_name(library: Library, target: Target) -> str:
    """TensorRT's kernel timings. Tasks differ only in their constants, so one task's timings serve the others."""
    return f"{target.arch}.{_digest(library.title, _machine(target))}.timings"


def kernels_name(engine: str, target: Target) -> str:
    """The kernels that TensorRT-RTX compiled for an engine, on this model of GPU."""
    return f"{engine.removesuffix('.engine')}.{_digest(_machine(target))}.kernels"


def _machine(target: Target) -> tuple[str | None, ...]:
    return target.device, platform.system(), platform.machine()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]
