"""A preset with random weights, to show what a network of its size costs. Its images mean nothing."""

from pathlib import Path

import torch

from ptrt.export.exporter import export
from ptrt.model.checkpoint import pack_model
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.training.presets import Recipe


def random_bundle(recipe: Recipe, folder: Path, threads: int) -> Path:
    torch.manual_seed(0)
    model = ProbBBDM(recipe.architecture)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and not module.weight.any():
            module.reset_parameters()  # zeros run faster than real weights on some hardware
    weights = folder / "random.safetensors"
    weights.write_bytes(pack_model(model, {"activation_peak": 0.0, "weights": "random"}, torch.float16))
    del model
    return export(weights, folder / "bundle", threads=threads, say=lambda line: None).folder
