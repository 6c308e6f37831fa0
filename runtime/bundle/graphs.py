"""Naming a bundle's graphs."""

from typing import NamedTuple

from ptrt.runtime.core.tasks import Task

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
    """The network for one task. docs/bundle-format.md gives its inputs and outputs."""

    task: Task
    kind: str
    noisy: bool = False

    @property
    def name(self) -> str:
        return f"{self.task.key}.{self.kind}{'.noisy' * self.noisy}"

    @property
    def file(self) -> str:
        """Only a graph that others take as their template has one."""
        return f"{self.name}.{'json' if self.kind == FUSED else 'onnx'}"

    @property
    def table(self) -> str:
        """Beside a template: a row of constants for each task that uses it, its own first."""
        return f"{self.task.key}.{self.kind}.table"
