"""A bundle while it is being written."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import set_external_data

from ptrt.export.graphs import SMALLEST_SHARED_TENSOR
from ptrt.runtime.bundle.graphs import TENSOR_FILES, Graph
from ptrt.runtime.bundle.manifest import MANIFEST, Bundle, manifest_hash
from ptrt.runtime.core.files import json_bytes

ALIGNMENT = 64


class Draft:
    """Writes into a staging folder. Tensors that graphs have in common are stored once."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self._offsets: dict[tuple[str, bytes], int] = {}

    def add_file(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)

    def add_graph(self, graph: Graph, model: onnx.ModelProto) -> None:
        """Moves the model's larger tensors out of it."""
        for tensor in model.graph.initializer:
            if len(content := tensor.raw_data) >= 4 * SMALLEST_SHARED_TENSOR:
                set_external_data(tensor, TENSOR_FILES[graph.kind], self._store(graph, content), len(content))
                tensor.ClearField("raw_data")
        self.add_file(graph.file, model.SerializeToString())
        self.manifest["graphs"][graph.name] = {}

    def add_operations(self, graph: Graph, operations: list[dict[str, Any]]) -> None:
        def stored(array: np.ndarray) -> dict[str, Any]:
            return {"offset": self._store(graph, array.tobytes()), "shape": array.shape}

        self.add_file(graph.file, json.dumps(operations, default=stored).encode())
        self.manifest["graphs"][graph.name] = {}

    def _store(self, graph: Graph, content: bytes) -> int:
        """The offset in the graph's tensor file."""
        key = TENSOR_FILES[graph.kind], hashlib.sha256(content).digest()
        if key not in self._offsets:
            with (self.folder / key[0]).open("ab") as store:
                self._offsets[key] = store.tell()
                store.write(content + bytes(-len(content) % ALIGNMENT))
        return self._offsets[key]

    def seal(self) -> Bundle:
        """Write the manifest for the files as they now are."""
        files = sorted(path for path in self.folder.iterdir() if path.name != MANIFEST)
        self.manifest["files"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        self.manifest["hash"] = manifest_hash(self.manifest)
        self.add_file(MANIFEST, json_bytes(self.manifest))
        return Bundle(self.folder)
