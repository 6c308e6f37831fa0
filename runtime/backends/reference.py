"""The reference that every other back end is judged against: PyTorch, eager, FP32, on the CPU."""

from typing import Any

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings
from ptrt.runtime.bundle.graphs import Graph
from ptrt.runtime.bundle.manifest import WEIGHTS, Bundle
from ptrt.runtime.core.errors import require
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window


def load_torch_model(bundle: Bundle) -> Any:
    torch = require("torch", "train", "a PyTorch back end")
    from ptrt.model.checkpoint import load_model

    model = load_model(str(bundle.path(WEIGHTS)))[0]
    for task, own in bundle.overlay.tasks.items():
        for name, row in own.weights.items():
            model.get_parameter(name)[bundle.network.tasks.index(task)] = torch.tensor(row)
    return model


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        super().__init__(bundle, settings)
        self.model = load_torch_model(bundle)

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        import torch

        task, callers_threads = torch.tensor(self.network.tasks.index(graph.task)), torch.get_num_threads()
        torch.set_num_threads(self.settings.threads)
        try:
            with torch.inference_mode():
                for window in windows:
                    inputs = {
                        name: torch.from_numpy(array) for name, array in self.inputs(slices, window, draw).items()
                    }
                    answers = self.model.outputs(task=task, **inputs, with_deviation=len(out) > 1)
                    self._paste(out, window, [answer.numpy() for answer in answers])
        finally:
            torch.set_num_threads(callers_threads)
