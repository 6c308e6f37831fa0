"""Reading a bundle: a manifest, weights, graphs and a probe. docs/bundle-format.md describes the files."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ptrt.runtime.bundle.graphs import FP32, TENSOR_FILES, Graph
from ptrt.runtime.bundle.overlay import OWN_TENSORS, Overlay
from ptrt.runtime.core.errors import BundleError
from ptrt.runtime.core.files import temporary_files
from ptrt.runtime.core.network import DEVIATION, IMAGE, Network
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, Task

FORMAT_VERSION = 4  # older ones lack fields of Network that have a default, and 1 and 2 have a file for every graph
BUNDLED = Path(__file__).parents[1] / "bundled"
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
CLASSIFIER = "classifier.onnx"
PROBE = "probe.npz"
MOST_TASKS_NAMED = 6


class GraphContent(NamedTuple):
    graph: bytes
    """ONNX, or JSON for a fused graph."""
    tensors: dict[str, bytes]
    """The content of each file that it refers to."""


class Bundle:
    """Each file is checked against the manifest's hash before its first use."""

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self.plain, self.overlay = self, Overlay({})
        self.folder = BUNDLED if folder is None else Path(folder)
        if not (self.folder / MANIFEST).is_file():
            raise BundleError(f"{self.folder}: not a bundle, as it has no {MANIFEST}; make one with `ptrt export`")
        try:
            self.manifest: dict[str, Any] = json.loads((self.folder / MANIFEST).read_bytes())
            if self.manifest["format_version"] > FORMAT_VERSION:
                raise BundleError(f"{self.folder}: was written by a newer ptrt; upgrade ptrt")
            if self.manifest["hash"] != manifest_hash(self.manifest):
                raise ValueError("it does not match its own hash")
            self.network = _network(self.manifest["network"])
            _check_listing(self.manifest)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(MANIFEST, f"{error} is missing" if type(error) is KeyError else str(error)) from error

    @property
    def hash(self) -> str:
        """Covers the manifest, and through it every file."""
        return self.manifest["hash"]

    @property
    def files(self) -> tuple[Path, ...]:
        """With its profile's."""
        own = (self.folder / name for name in (MANIFEST, *self.manifest["files"]))
        return (*own, *filter(None, [self.overlay.file]))

    def under(self, overlay: Overlay) -> "Bundle":
        """A view in which the overlay's tasks replace the bundle's own. Its `plain` is the bundle without them."""
        view = copy.copy(self.plain)
        view.overlay = overlay
        return view

    def read(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read_bytes()
        except OSError as error:
            raise self.damaged(name, error.strerror or str(error)) from error
        if hashlib.sha256(content).hexdigest() != self.manifest["files"].get(name):
            raise self.damaged(name, "it does not match its hash")
        return content

    def path(self, name: str) -> Path:
        """For a library that reads the file itself."""
        self.read(name)
        return self.folder / name

    def has(self, graph: Graph) -> bool:
        return graph.name in self._entries(graph.task)

    def _entries(self, task: Task) -> dict[str, Any]:
        return own.measured if (own := self.overlay.tasks.get(task)) else self.manifest["graphs"]

    def measured(self, graph: Graph) -> dict[str, Any]:
        """What export or calibration found: `agreement_db`, what it was `measured_on`, and `probe_db`."""
        if graph.task not in (tasks := self.network.tasks):
            same_target = [task for task in tasks if task.target == graph.task.target]
            named = ", ".join(map(str, tasks if len(tasks) <= MOST_TASKS_NAMED else same_target or tasks))
            raise BundleError(f"{self.folder}: has no {graph.task} model; choose from {named}")
        if not self.has(graph):
            remedy = "export it again" if graph.kind == FP32 else "run `ptrt calibrate`"
            raise BundleError(f"{self.folder}: has no {graph.name} graph that passed the gate; {remedy}")
        return self._entries(graph.task)[graph.name]

    def template(self, graph: Graph) -> Graph:
        """The graph whose file this one uses, with its own row of constants."""
        return graph._replace(task=Task.from_key(self.plain.measured(graph).get("template", graph.task.key)))

    def content(self, graph: Graph) -> GraphContent:
        if own := self.overlay.tasks.get(graph.task):
            self.measured(graph)
            beneath = self.plain.content(graph).tensors if self.plain.has(graph) else {}
            return GraphContent(own.graph_file(graph), {**beneath, OWN_TENSORS: own.tensors})
        template, shared = self.template(graph), TENSOR_FILES[graph.kind]
        tensors = {shared: self.read(shared)}
        if row := self.measured(graph).get("row"):
            tensors[template.table] = self.read(template.table)[slice(*row)]
        return GraphContent(self.read(template.file), tensors)

    @contextmanager
    def on_disk(self, graph: Graph) -> Iterator[Path]:
        """The graph as a file with its tensors beside it, in a folder that lasts as long as the block."""
        content = self.content(graph)
        with temporary_files({graph.file: content.graph, **content.tensors}) as folder:
            yield folder / graph.file

    def damaged(self, name: str, cause: str) -> BundleError:
        return BundleError(f"{self.folder / name}: the bundle is damaged ({cause}); copy, install or export it again")


def manifest_hash(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "hash"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _network(fields: dict[str, Any]) -> Network:
    lists: dict[str, Any] = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    network = Network(**{**fields, **lists, "tasks": tuple(map(Task.from_key, fields["tasks"]))})

    def is_count(value: object, most: int) -> bool:
        return type(value) is int and 1 <= value <= most

    sound = {
        "tasks": network.tasks and set(network.tasks) <= set(ALL_TASKS),
        "steps": is_count(network.steps, 1000),
        "draw_steps": type(network.draw_steps) is int and 0 <= network.draw_steps <= 1000,
        "stride": network.stride in (1, 2, 4, 8, 16, 32) and is_count(network.stride, 32),
        "context_slices": is_count(network.context_slices, 31) and network.context_slices % 2,
        "context_mm": type(network.context_mm) in (int, float) and 0 < network.context_mm <= 20,
        "croppable": type(network.croppable) is bool,
        "latent_skip": type(network.latent_skip) is bool,
        "contrasts": set(network.contrasts) <= set(CONTRASTS),
        "labels": network.labels and set(network.labels) <= set(CONTRASTS),
        "outputs": network.outputs == (IMAGE, DEVIATION) or (network.outputs == (IMAGE,) and not network.draw_steps),
    }
    if wrong := [name for name, holds in sound.items() if not holds]:
        raise ValueError(f"its network's {wrong[0]} is not valid")
    return network


def _check_listing(manifest: dict[str, Any]) -> None:
    if any(Path(name).name != name or name in ("", "..") for name in manifest["files"].keys()):  # noqa: SIM118
        raise ValueError("it lists a file outside its folder")
    check_entries(manifest["graphs"])


def check_entries(graphs: dict[str, Any]) -> None:
    for name, entry in graphs.items():
        figures, row = (entry["agreement_db"], entry["probe_db"]), entry.get("row", [0, 0])
        places = [type(end) for end in row] == [int, int] and isinstance(entry.get("template", ""), str)
        if not (places and all(type(figure) in (int, float) for figure in figures)):
            raise ValueError(f"its entry for {name} is not valid")
