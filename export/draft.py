"""A bundle while it is being written."""

import hashlib
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import set_external_data

from ptrt.export.graphs import SMALLEST_SHARED_TENSOR
from ptrt.runtime.bundle import MANIFEST, TENSOR_FILES, Bundle, Graph, manifest_hash
from ptrt.runtime.files import json_bytes

ALIGNMENT = 64


class Draft:
    """Writes into a staging folder. Tensors that graphs have in common are stored once."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self._offsets: dict[tuple[str, bytes], int] = {}

    def add_file(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)

    def add_graph(self, graph: Graph, model: onnx.ModelProto, measured: dict[str, Any]) -> None:
        """Moves the model's larger tensors out of it."""
        location = TENSOR_FILES[graph.kind]
        with (self.folder / location).open("ab") as store:
            for tensor in model.graph.initializer:
                if len(content := tensor.raw_data) >= 4 * SMALLEST_SHARED_TENSOR:
                    key = location, hashlib.sha256(content).digest()
                    if key not in self._offsets:
                        self._offsets[key] = store.tell()
                        store.write(content + bytes(-len(content) % ALIGNMENT))
                    set_external_data(tensor, location, self._offsets[key], len(content))
                    tensor.ClearField("raw_data")
        self.add_file(graph.file, model.SerializeToString())
        self.manifest["graphs"][graph.name] = measured

    def seal(self) -> Bundle:
        """Write the manifest for the files as they now are."""
        files = sorted(path for path in self.folder.iterdir() if path.name != MANIFEST)
        self.manifest["files"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        self.manifest["hash"] = manifest_hash(self.manifest)
        self.add_file(MANIFEST, json_bytes(self.manifest))
        return Bundle(self.folder)
