"""Taking the task out of a model: what is left is the same network for every task, and a set of constants."""

import copy

import torch
from torch import Tensor, nn

from ptrt.model.bridge import bridge_times
from ptrt.model.layers import Condition, Layer
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.task_layers import Readout, SourceLayer
from ptrt.runtime.core.tasks import Task


def task_constants(model: ProbBBDM, task: Task) -> dict[str, Tensor]:
    """Each layer's kernel, and its bias at each step, by the names that `Template` gives them."""
    return {
        f"model.{path}.{name}": value
        for path, layer in model.named_modules()
        if isinstance(layer, Layer)
        for name, value in _layer_constants(model, layer, task).items()
    }


def task_kernels(model: ProbBBDM) -> set[str]:
    """The names of the kernels that differ from task to task."""
    return {f"model.{path}.weight" for path, layer in model.named_modules() if isinstance(layer, SourceLayer | Readout)}


def _layer_constants(model: ProbBBDM, layer: Layer, task: Task) -> dict[str, Tensor]:
    index, times = torch.tensor(model.architecture.tasks.index(task.key)), _times(model, layer)
    inputs = layer.weight.shape[1] * (len(task.sources) if isinstance(layer, SourceLayer) else 1)
    biases = {f"bias{step}": layer.bias(Condition(index, time)) for step, time in enumerate(times)}
    return {"weight": layer.kernel(Condition(index), inputs), **biases}


def _times(model: ProbBBDM, layer: Layer) -> list[float | None]:
    shape, draws = model.architecture, model.drawer is not None and layer in model.drawer.modules()
    return [None] if layer.time_bias is None else [*bridge_times(shape.draw_steps if draws else shape.steps)[:-1]]


class _Placeholder(Layer):
    """Its constants are random, so that the exporter can neither merge two of them nor drop one."""

    def __init__(self, model: ProbBBDM, layer: Layer, task: Task) -> None:
        nn.Module.__init__(self)
        self.stride, self.upsample, self.relu, self._times = (
            layer.stride,
            layer.upsample,
            layer.relu,
            _times(model, layer),
        )
        generator = torch.Generator().manual_seed(id(layer))
        for name, value in _layer_constants(model, layer, task).items():
            self.register_buffer(name, torch.rand(value.shape, generator=generator))

    def bias(self, condition: Condition) -> Tensor:
        return getattr(self, f"bias{self._times.index(condition.time) if len(self._times) > 1 else 0}")  # type: ignore[arg-type]


class Template(nn.Module):
    """The network for tasks with as many sources as `task`, to be traced and then given each task's constants."""

    def __init__(self, model: ProbBBDM, task: Task, with_deviation: bool) -> None:
        super().__init__()
        self.model, self._with_deviation = copy.deepcopy(model), with_deviation
        for path, layer in model.named_modules():
            if isinstance(layer, Layer):
                self.model.set_submodule(path, _Placeholder(model, layer, task))

    def forward(self, stack: Tensor, noise: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.model.outputs(stack, torch.zeros(()), noise, with_deviation=self._with_deviation)
