"""Reading a bundle: a manifest, weights, graphs and a probe. docs/bundle-format.md describes the files."""

import hashlib
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ptrt.runtime.contrasts import DEFAULT_TARGET, Task
from ptrt.runtime.errors import BundleError

FORMAT_VERSION = 2  # 1 lacks `latent_skip` and FUSED graphs
BUNDLED = Path(__file__).with_name("bundled")
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
CLASSIFIER = "classifier.onnx"
PROBE = "probe.npz"

# The kinds of graph. The last three are all 8-bit: for ONNX Runtime's CPU kernels, for ptrt's own, and for TensorRT.
FP32, FP16, INT8, FUSED, QDQ = "fp32", "fp16", "int8", "fused", "qdq"
TENSOR_FILES = {
    FP32: "float.tensors",
    FP16: "float.tensors",
    INT8: "int8.tensors",
    FUSED: "int8.tensors",
    QDQ: "qdq.tensors",
}


class Graph(NamedTuple):
    """In FP32, `stack` [N, context, H, W] and, if noisy, `noise` [N, steps, H, W] give `image` [N, 1, H, W]."""

    task: Task
    kind: str
    noisy: bool = False

    @property
    def name(self) -> str:
        return f"{self.task.key}.{self.kind}{'.noisy' * self.noisy}"

    @property
    def file(self) -> str:
        return f"{self.name}.{'json' if self.kind == FUSED else 'onnx'}"


@dataclass(frozen=True)
class Network:
    """What the runtime must know of the model."""

    tasks: tuple[Task, ...]
    steps: int
    stride: int
    context_slices: int
    context_mm: float
    croppable: bool
    latent_skip: bool = False

    def default_target(self, source: str) -> str:
        """The paper's, unless there is just one task from this source."""
        targets = [task.target for task in self.tasks if task.source == source]
        return targets[0] if len(targets) == 1 else DEFAULT_TARGET[source]


class Bundle:
    """Each file is checked against the manifest's hash before its first use."""

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self.folder = BUNDLED if folder is None else Path(folder)
        if not (self.folder / MANIFEST).is_file():
            raise BundleError(f"{self.folder}: not a bundle, as it has no {MANIFEST}; make one with `ptrt export`")
        self._checked: set[str] = set()
        try:
            self.manifest: dict[str, Any] = json.loads((self.folder / MANIFEST).read_bytes())
            if self.manifest["format_version"] > FORMAT_VERSION:
                raise BundleError(f"{self.folder}: was written by a newer ptrt; upgrade ptrt")
            if self.manifest["hash"] != manifest_hash(self.manifest):
                raise ValueError("it does not match its own hash")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(MANIFEST, str(error)) from error
        network = self.manifest["network"]
        self.network = Network(**{**network, "tasks": tuple(map(Task.from_key, network["tasks"]))})

    @property
    def hash(self) -> str:
        """Covers the manifest, and through it every file."""
        return self.manifest["hash"]

    def path(self, name: str) -> Path:
        path = self.folder / name
        if name not in self._checked:
            try:
                if hashlib.sha256(path.read_bytes()).hexdigest() != self.manifest["files"].get(name):
                    raise self._damaged(name, "it does not match its hash")
            except OSError as error:
                raise self._damaged(name, error.strerror or str(error)) from error
            self._checked.add(name)
        return path

    def has(self, graph: Graph) -> bool:
        return graph.name in self.manifest["graphs"]

    def measured(self, graph: Graph) -> dict[str, Any]:
        """What export or calibration found: `agreement_db`, what it was `measured_on`, and `probe_db`."""
        if graph.task not in self.network.tasks:
            tasks = ", ".join(map(str, self.network.tasks))
            raise BundleError(f"{self.folder}: has no {graph.task} model; choose from {tasks} with --from and --to")
        if not self.has(graph):
            raise BundleError(f"{self.folder}: has no {graph.name} graph that passed the gate; run `ptrt calibrate`")
        return self.manifest["graphs"][graph.name]

    def graph_path(self, graph: Graph) -> Path:
        """Its weights are in the file beside it that TENSOR_FILES names."""
        self.measured(graph)
        self.path(TENSOR_FILES[graph.kind])
        return self.path(graph.file)

    def _damaged(self, name: str, cause: str) -> BundleError:
        return BundleError(f"{self.folder / name}: the bundle is damaged ({cause}); copy, install or export it again")


def manifest_hash(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "hash"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
