"""Watching a float graph on real slices: the ranges of its tensors and the correlations of its layers' inputs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ptrt.calibration.topology import Topology
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.imaging.intensity import SOURCE_RANGE

Feeds = list[dict[str, np.ndarray]]

VALUES_PER_SLICE = 8000
PATCHES_PER_SLICE = 128
MAX_CORRELATED_INPUTS = 2400
BLANK_SIDE = 192
RANGE_MARGIN = 1.15  # unseen scans reach further, and clipping one costs far more than the coarser steps do
NOISY_RANGE_MARGIN = 1.7  # a draw is a deviation times noise, and both have long tails


class Range(NamedTuple):
    low: float
    high: float

    def joined(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def grid(self) -> tuple[float, int]:
        """Scale and zero point, for unsigned bytes. A ReLU's range starts at 0, so saturation performs it."""
        return (self.high - self.low) / 255, round(-255 * self.low / (self.high - self.low))


Moments = dict[bytes, np.ndarray | int]
"""For each kernel, the sum of the outer products of its inputs, or 0 if none were seen."""


def _tensors(graph: Topology, feeds: Feeds, wanted: list[str] | None = None) -> Iterator[dict[str, np.ndarray]]:
    names = [name for name in wanted or graph.quantisable_tensors() if name in graph.producer]
    session = cpu_session(graph.model(tap=tuple(names)).SerializeToString())
    for feed in feeds:
        yield {**feed, **dict(zip(names, session.run(names, feed), strict=True))}


def blank_values(graph: Topology) -> dict[str, np.ndarray]:
    """Each tensor's channels in the middle of an empty slice."""
    feed = {name: np.zeros((1, planes, BLANK_SIDE, BLANK_SIDE), "f4") for name, planes in graph.input_planes.items()}
    blank = {}
    for name, tensor in next(_tensors(graph, [feed])).items():
        middle = slice(tensor.shape[-1] // 2 - 2, tensor.shape[-1] // 2 + 2)  # upsampling leaves a repeating pattern
        blank[name] = tensor[0, :, middle, middle].mean(axis=(1, 2))
    return blank


def channel_peaks(graph: Topology, feeds: Feeds) -> dict[str, np.ndarray]:
    """For each layer's input, each channel's largest magnitude in a typical slice."""
    peaks: dict[str, np.ndarray] = {}
    for tensors in _tensors(graph, feeds):
        for name in {node.input[0] for node in graph.convolutions}:
            peak = np.maximum(tensors[name].max(axis=(0, 2, 3)), -tensors[name].min(axis=(0, 2, 3)))
            peaks[name] = peaks.get(name, 0) + peak / len(feeds)
    return peaks


def observe(graph: Topology, feeds: Feeds, moments: Moments, known: dict[int, Range]) -> dict[str, Range]:
    """Return each tensor's range, and add to the second moments of the inputs of each kernel that `moments` lists.

    Tensors whose lineage is in `known` take the range given there, and add nothing.
    """
    rng, values, patches = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    ranges = {name: known[key] for name in graph.quantisable_tensors() if (key := graph.lineage[name]) in known}
    for node in (node for node in graph.nodes if node.op_type == "Clip"):
        # This is the deviation or its log. Its rare high values matter most, so it keeps all that the clip allows.
        ranges[node.input[0]] = Range(*(float(graph.constants[name]) for name in node.input[1:]))  # type: ignore[arg-type]
    names = [name for name in graph.quantisable_tensors() if name not in ranges]
    margin = NOISY_RANGE_MARGIN if "noise" in graph.input_planes else RANGE_MARGIN
    layers = [node for node in graph.convolutions if node.input[0] not in ranges]
    for tensors in _tensors(graph, feeds, names):
        for name in names:
            values[name].append(tensors[name].ravel()[:: tensors[name].size // VALUES_PER_SLICE | 1].copy())
        for node in layers:
            features, kernel = tensors[node.input[0]][0], graph.kernel_id(node)
            side = 1 if node.op_type == "ConvTranspose" else graph.filters(node).shape[-1]
            if kernel in moments and len(features) * side**2 <= MAX_CORRELATED_INPUTS:
                patches[kernel].append(_patches(features, side, rng))
    for kernel, rows in patches.items():
        stacked = np.concatenate(rows)
        moments[kernel] = moments[kernel] + stacked.T @ stacked
    ranges |= {name: least_error_range(np.concatenate(values[name]), margin) for name in names}
    # Rounding the sources costs more than rounding anything else, and they never pass their own limit.
    ranges |= {name: Range(0.0, SOURCE_RANGE[1]) for name in names if graph.origin(name) == "stack"}
    return ranges


def _patches(features: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """[patches, channels × side × side], from random places."""
    y, x = (
        (rng.integers(max(1, size - side + 1), size=(PATCHES_PER_SLICE, 1)) + np.arange(side)) % size
        for size in features.shape[1:]
    )
    return features[:, y[:, :, None], x[:, None, :]].swapaxes(0, 1).reshape(PATCHES_PER_SLICE, -1)


def least_error_range(values: np.ndarray, margin: float) -> Range:
    """The range where the squared errors of clipping and of rounding to 8 bits add up to least."""
    ordered = np.sort(values[values != 0]).astype(float)
    if not ordered.size:
        return Range(0.0, 1.0)
    shares = np.geomspace(0.1, 1, 25)
    lows, highs = min(ordered[0], 0) * shares, max(ordered[-1], 0) * shares
    below = np.array([np.square(ordered[: np.searchsorted(ordered, low)] - low).sum() for low in lows])
    above = np.array([np.square(ordered[np.searchsorted(ordered, high) :] - high).sum() for high in highs])
    rounding = ordered.size * ((highs - lows[:, None]) / 255) ** 2 / 12
    low, high = np.unravel_index((rounding + below[:, None] + above).argmin(), rounding.shape)
    return Range(margin * float(lows[low]), margin * float(highs[high]))
