"""Choosing each task's ranges, its rounded weights, and the layers that stay in float."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import onnx

from ptrt.calibration.observation import Feeds, Range, channel_peaks, observe
from ptrt.calibration.topology import Topology
from ptrt.calibration.weights import Rounded, equalise, round_filters
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.core.network import IMAGE
from ptrt.runtime.core.onnx_sessions import cpu_session

AIM_DB = REQUIRED_DB["int8"] + 3  # over the trial slices, which leaves room for the worst unseen scan
TRIAL_SLICES = 4
PEAK_SLICES = 96
MAX_FLOAT_SHARE = 0.35

Weights = dict[str, Rounded]
Builder = Callable[[Topology, dict[str, Range], Weights], onnx.ModelProto]


@dataclass
class Fit:
    """One float graph, and what quantising it takes."""

    graph: Topology
    feeds: Feeds
    ranges: dict[str, Range] = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)


def fit(pairs: list[tuple[Fit, Fit]], threads: int) -> None:
    """Fill in each task's graphs, without noise and with it. Tasks that share a kernel share its rounding."""
    fits = [one for pair in pairs for one in pair]
    each = -(-PEAK_SLICES // len(fits))

    def watch(pair: tuple[Fit, Fit]) -> dict[bytes, np.ndarray]:
        (plain, noisy), moments = pair, dict[bytes, np.ndarray]()
        plain.ranges = observe(plain.graph, plain.feeds, moments, {})
        # Noise changes nothing before the latent, and only a little after it.
        known = {plain.graph.lineage[name]: found for name, found in plain.ranges.items()}
        noisy.ranges = observe(noisy.graph, noisy.feeds[::3], moments, known)
        return moments

    with ThreadPoolExecutor(threads) as pool:
        peaks = pool.map(lambda at, one: channel_peaks(one.graph, _some(one.feeds, each, at)), range(len(fits)), fits)
        equalise([one.graph for one in fits], list(peaks))
        correlations: dict[bytes, np.ndarray] = {}
        for start in range(0, len(pairs), threads):  # a few at a time, as each task's moments are large
            for moments in pool.map(watch, pairs[start : start + threads]):
                for kernel, moment in moments.items():
                    correlations[kernel] = correlations.get(kernel, 0) + moment
        filters = {one.graph.kernel_id(n): one.graph.filters(n) for one in fits for n in one.graph.convolutions}
        rounded = dict(
            zip(filters, pool.map(round_filters, filters.values(), map(correlations.get, filters)), strict=True)
        )
    for one in fits:
        one.weights = {node.input[1]: rounded[one.graph.kernel_id(node)] for node in one.graph.convolutions}


def _some(feeds: Feeds, count: int, turn: int = 0) -> Feeds:
    step = -(-len(feeds) // count)
    return feeds[turn % step :: step]


class FloatLayers:
    """Finds the fewest layers to leave in float for a graph to reach the aim. Only calibration slices decide."""

    def __init__(self, build: Builder, centre: int) -> None:
        """`centre` is the channel of the input that shows the brain."""
        self._build, self._centre = build, centre
        self._rankings: dict[frozenset[str], list[str]] = {}

    def of(self, one: Fit) -> list[str]:
        feeds = _some(one.feeds, TRIAL_SLICES)

        def answer(model: onnx.ModelProto) -> np.ndarray:
            session = cpu_session(model.SerializeToString())
            return np.concatenate([session.run([IMAGE], feed)[0].ravel() for feed in feeds])

        expected = answer(one.graph.model())
        brain = np.concatenate([feed["stack"][:, self._centre].ravel() > 0 for feed in feeds])

        def decibels(*floats: str) -> float:
            return compare(expected, answer(self.built(one, list(floats))), brain).decibels

        if decibels() >= AIM_DB:
            return []
        # The same layers are sensitive in every task, and tasks that leave the same ones out share a file.
        if (layers := frozenset(one.weights)) not in self._rankings:
            self._rankings[layers] = sorted(one.weights, key=decibels, reverse=True)
        ranked, most = self._rankings[layers], max(1, int(MAX_FLOAT_SHARE * len(layers)))
        counts = (count for count in (1, 2, 4, 8) if count < most)
        return sorted(ranked[: next((count for count in counts if decibels(*ranked[:count]) >= AIM_DB), most)])

    def built(self, one: Fit, floats: list[str]) -> onnx.ModelProto:
        return self._build(one.graph, one.ranges, {name: w for name, w in one.weights.items() if name not in floats})
