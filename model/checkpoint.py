"""Weights on disk: one safetensors file whose metadata holds everything needed to rebuild the model."""

import json
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch

from ptrt.model.architecture import Architecture
from ptrt.model.prob_bbdm import ProbBBDM

FORMAT_VERSION = 4  # older ones lack fields of the architecture, whose defaults give their behaviour
CHECKPOINT = "checkpoint.safetensors"


def pack(tensors: dict[str, torch.Tensor], facts: dict[str, Any]) -> bytes:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(tensors, {"ptrt": json.dumps({"format_version": FORMAT_VERSION, **facts})})


def unpack(path: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Raises ValueError for a file that is damaged, foreign or too new."""
    try:
        with safetensors.safe_open(path, "pt") as stored:
            facts = json.loads((stored.metadata() or {})["ptrt"])
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (it is no dict)
    except (safetensors.SafetensorError, KeyError, OSError) as error:
        raise ValueError(f"not a whole ptrt checkpoint ({error}); copy it again") from error
    if facts.pop("format_version") > FORMAT_VERSION:
        raise ValueError("written by a newer ptrt; upgrade ptrt")
    return tensors, facts


def pack_model(model: ProbBBDM, provenance: dict[str, Any], dtype: torch.dtype = torch.float32) -> bytes:
    weights = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    return pack(weights, {"architecture": asdict(model.architecture), "provenance": provenance})


def load_model(path: str, **changes: Any) -> tuple[ProbBBDM, dict[str, Any]]:
    """An FP32 model ready for inference, and its provenance. `changes` override fields of the architecture."""
    weights, facts = unpack(path)
    if "architecture" not in facts:
        raise ValueError(f"holds an optimiser's state; give the run's folder or its {CHECKPOINT}")
    with torch.random.fork_rng(devices=[]):
        model = ProbBBDM(Architecture.from_dict({**facts["architecture"], **changes}))
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False), facts["provenance"]
