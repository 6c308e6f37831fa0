"""Watching a float graph on real slices: the ranges of its tensors and the correlations of its layers' inputs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ptrt.calibration.topology import Topology
from ptrt.runtime.core.onnx_sessions import cpu_session

Feeds = list[dict[str, np.ndarray]]

VALUES_PER_SLICE = 16_000
PATCHES_PER_SLICE = 128
MAX_CORRELATED_INPUTS = 2400
BLANK_SIDE = 192
RANGE_MARGIN = 1.4  # unseen scans reach further, and clipping one costs far more than the coarser steps do


class Range(NamedTuple):
    low: float
    high: float

    @property
    def grid(self) -> tuple[float, int]:
        """Scale and zero point, for unsigned bytes. A ReLU's range starts at 0, so saturation performs it."""
        return (self.high - self.low) / 255, round(-255 * self.low / (self.high - self.low))


def _tensors(graph: Topology, feeds: Feeds) -> Iterator[dict[str, np.ndarray]]:
    names = [name for name in graph.quantisable_tensors() if name in graph.producer]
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


def observe(
    graph: Topology, feeds: Feeds, correlations: dict[bytes, np.ndarray], known: dict[int, Range]
) -> dict[str, Range]:
    """Return each tensor's range, and add the second moments of each kernel's input patches to `correlations`.

    Tensors whose lineage is in `known` take the range given there, and add nothing.
    """
    rng, values, patches = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    ranges = {name: known[key] for name in graph.quantisable_tensors() if (key := graph.lineage[name]) in known}
    for node in (node for node in graph.nodes if node.op_type == "Clip"):
        # This is the log of the deviation. Its rare high values matter most, so it keeps all that the clip allows.
        ranges[node.input[0]] = Range(*(float(graph.constants[name]) for name in node.input[1:]))
    names = [name for name in graph.quantisable_tensors() if name not in ranges]
    for tensors in _tensors(graph, feeds):
        for name in names:
            values[name].append(tensors[name].ravel()[:: tensors[name].size // VALUES_PER_SLICE | 1].copy())
        for node in (node for node in graph.convolutions if node.input[0] not in ranges):
            kernel = (1, 1) if node.op_type == "ConvTranspose" else graph.filters(node).shape[2:]
            features = tensors[node.input[0]][0]
            if len(features) * np.prod(kernel) <= MAX_CORRELATED_INPUTS and min(features.shape[1:]) >= kernel[0]:
                windows = sliding_window_view(features, kernel, axis=(1, 2)).transpose(1, 2, 0, 3, 4)
                y, x = (rng.integers(side, size=PATCHES_PER_SLICE) for side in windows.shape[:2])
                patches[graph.kernel_id(node)].append(windows[y, x].reshape(PATCHES_PER_SLICE, -1))
    for layer, rows in patches.items():
        stacked = np.concatenate(rows)
        correlations[layer] = correlations.get(layer, 0) + stacked.T @ stacked
    return ranges | {name: least_error_range(np.concatenate(values[name])) for name in names}


def least_error_range(values: np.ndarray) -> Range:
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
    return Range(RANGE_MARGIN * float(lows[low]), RANGE_MARGIN * float(highs[high]))
