"""A graph split into its shape and its constants, so that tasks of one shape can share a file."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.external_data_helper import set_external_data

from ptrt.runtime.bundle.manifest import GraphContent

Operation = dict[str, Any]

NUMBERS_BY_TASK = ("scale", "zero", "addend_scale")


class Place(NamedTuple):
    file: str
    offset: int
    length: int


class Blueprint(ABC):
    shape: bytes
    """Equal for graphs that differ only in their constants."""
    constants: list[bytes]
    most_inline: int
    """A constant of up to this many bytes stays in the graph's own file, if all tasks agree on it."""

    def share_constants(self, known: dict[bytes, bytes]) -> None:
        """So that memory holds one copy of the weights, however many tasks have them."""
        self.constants = [known.setdefault(content, content) for content in self.constants]

    @abstractmethod
    def file(self, places: list[Place | None]) -> bytes:
        """With each constant at its place, or inside the file."""


class OnnxBlueprint(Blueprint):
    most_inline = 1023

    def __init__(self, model: onnx.ModelProto) -> None:
        """Empties the model's tensors."""
        self.constants = [tensor.raw_data for tensor in model.graph.initializer]
        for tensor in model.graph.initializer:
            tensor.ClearField("raw_data")
        self.shape = model.SerializeToString(deterministic=True)

    def file(self, places: list[Place | None]) -> bytes:
        model = onnx.load_from_string(self.shape)
        for tensor, content, place in zip(model.graph.initializer, self.constants, places, strict=True):
            if content:
                tensor.raw_data = content
            if place:
                set_external_data(tensor, *place)
                tensor.ClearField("raw_data")
        return model.SerializeToString()


class FusedBlueprint(Blueprint):
    most_inline = 8

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        self.constants = [array.tobytes() for _, _, array in self._arrays(operations)]
        self.shape = self.file([Place("", 0, 0)] * len(self.constants))

    def file(self, places: list[Place | None]) -> bytes:
        operations = [dict(operation) for operation in self._operations]
        for (operation, name, array), place in zip(self._arrays(operations), places, strict=True):
            if place:
                operation[name] = {"file": place.file, "offset": place.offset, "shape": array.shape}
        return json.dumps(operations).encode()

    @staticmethod
    def _arrays(operations: list[Operation]) -> Iterator[tuple[Operation, str, np.ndarray]]:
        for operation in operations:
            for name, value in operation.items():
                if isinstance(value, np.ndarray):
                    yield operation, name, value
                elif name in NUMBERS_BY_TASK and value is not None:
                    yield operation, name, np.array(value, "<f8")


def whole_model(content: GraphContent) -> onnx.ModelProto:
    """An ONNX graph of a bundle, with its tensors inside it."""
    model = onnx.load_from_string(content.graph)
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            start = int(place.get("offset", 0))
            tensor.raw_data = content.tensors[place["location"]][start : start + int(place["length"])]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model
