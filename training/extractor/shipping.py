"""Between PyTorch and the files that ship: for each network a graph, which holds its weights, and a probe."""

import warnings
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from ptrt.runtime.core.errors import BundleError
from ptrt.runtime.imaging.extractor.networks import INPUT, probe_input
from ptrt.training.extractor.networks import Compass, Outliner, Surveyor


def load(folder: Path | None) -> dict[str, nn.Module]:
    """The networks in a folder, or new ones."""
    networks: dict[str, nn.Module] = {"surveyor": Surveyor(), "outliner": Outliner(), "compass": Compass()}
    if folder is not None:
        for name, network in networks.items():
            if not (path := folder / f"{name}.onnx").is_file():
                raise BundleError(f"{path}: no such file; give a folder that this command wrote")
            stored = onnx.load(path).graph.initializer
            network.load_state_dict({entry.name: torch.tensor(onnx.numpy_helper.to_array(entry)) for entry in stored})
    return networks


def save(folder: Path, networks: dict[str, nn.Module]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, network in networks.items():
        probe, graph = torch.from_numpy(probe_input(name)), BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the newer exporter takes many seconds, and renames the weights
            torch.onnx.export(
                network,
                (probe,),
                graph,  # type: ignore[arg-type]
                input_names=[INPUT],
                dynamic_axes={INPUT: {0: "poses"} if name == "compass" else {2: "z", 3: "y", 4: "x"}},
                opset_version=17,
                do_constant_folding=False,
                dynamo=False,
            )
        with torch.no_grad():
            answers = network(probe)
        (folder / f"{name}.onnx").write_bytes(graph.getvalue())
        np.savez(folder / f"{name}.npz", answers=answers.numpy(), crc32=zlib.crc32(graph.getvalue()))
