"""Keeping a bundle's quantisation in the bundle, so that a profile can share its 8-bit weights."""

import json
import math
from typing import Any

import numpy as np

from ptrt.calibration.fitting import Quantisation
from ptrt.calibration.observation import Range
from ptrt.calibration.weights import Gains, Rounded
from ptrt.export.draft import Draft
from ptrt.runtime.bundle.graphs import INT8, TENSOR_FILES
from ptrt.runtime.bundle.manifest import Bundle

RECORD = "int8.json"


def add_record(draft: Draft, quantisation: Quantisation) -> None:
    """Its arrays go among the graphs' own, which already hold the large ones."""

    def stored(array: np.ndarray) -> dict[str, Any]:
        offset = draft.store(TENSOR_FILES[INT8], array.tobytes()).offset
        return {"offset": offset, "shape": array.shape, "kind": array.dtype.str}

    def brief(*ends: float) -> list[float]:
        return [float(f"{end:.4g}") for end in ends]

    gains, kernels, ranges = quantisation
    record = {
        "gains": dict(sorted(gains.items())),
        "kernels": {kernel.hex(): rounded for kernel, rounded in sorted(kernels.items())},
        "ranges": {graph: {n: brief(*r) for n, r in of.items()} for graph, of in ranges.items()},
    }
    draft.add_file(RECORD, json.dumps(record, default=stored, separators=(",", ":")).encode())


def read_record(bundle: Bundle) -> Quantisation | None:
    """None for a bundle that is not calibrated, or was in format 1 or 2."""
    if RECORD not in bundle.manifest["files"]:
        return None
    tensors = bundle.read(TENSOR_FILES[INT8])

    def array(fields: dict[str, Any]) -> Any:
        if "offset" not in fields:
            return fields
        return np.frombuffer(tensors, fields["kind"], math.prod(fields["shape"]), fields["offset"]).reshape(
            fields["shape"]
        )

    record = json.loads(bundle.read(RECORD), object_hook=array)
    return Quantisation(  # format 3 has more after each kernel and range
        {layer: Gains(*gains) for layer, gains in record["gains"].items()},
        {bytes.fromhex(kernel): Rounded(*rounded[:2]) for kernel, rounded in record["kernels"].items()},
        {graph: {n: Range(*r[:2]) for n, r in of.items()} for graph, of in record["ranges"].items()},
    )
