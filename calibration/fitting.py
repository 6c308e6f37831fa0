"""Choosing each task's ranges and its rounded weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from ptrt.calibration.examples import Example
from ptrt.calibration.observation import Feeds, Moments, Range, channel_peaks, observe
from ptrt.calibration.topology import Topology
from ptrt.calibration.weights import Gains, Rounded, equalise, equalising_gains, round_kernel
from ptrt.export.blueprints import whole_model
from ptrt.export.exporter import backend_of_kind
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import LATENT_LIMIT, Draw
from ptrt.runtime.imaging.slices import Slices, Window

DRAW = Draw(seed=1, number=0)
PEAK_SLICES = 48
MOMENT_TASKS = 8  # more would not change a shared kernel's rounding

Item = TypeVar("Item")


@dataclass
class Fit:
    """One float graph, and what quantising it takes."""

    graph: Topology
    feeds: Feeds
    ranges: dict[str, Range] = field(default_factory=dict)
    weights: dict[str, Rounded] = field(default_factory=dict)
    """By layer."""


class Pair(NamedTuple):
    plain: Fit
    noisy: Fit


class Quantisation(NamedTuple):
    """What a later fit needs in order to share this one's 8-bit weights."""

    gains: dict[str, Gains]
    kernels: dict[bytes, Rounded]
    """By the name and the values of the equalised kernel."""
    ranges: dict[str, dict[str, Range]]
    """By the name of the FP32 graph."""


def fit(
    bundle: Bundle, examples: dict[Task, list[Example]], threads: int, earlier: Quantisation | None = None
) -> tuple[dict[Task, Pair], Quantisation]:
    """Tasks that share a kernel share its rounding. After an `earlier` fit, ranges only widen."""
    pairs = _float_graphs(bundle, examples)
    fits = {Graph(task, FP32, one is pair.noisy).name: one for task, pair in pairs.items() for one in pair}
    graphs, kernels = [one.graph for one in fits.values()], dict(earlier.kernels if earlier else {})
    with ThreadPoolExecutor(threads) as pool:
        each = -(-PEAK_SLICES // len(fits))
        trials = [some(one.feeds, each, turn) for turn, one in enumerate(fits.values())]
        gains = earlier.gains if earlier else equalising_gains(graphs, list(pool.map(channel_peaks, graphs, trials)))
        list(pool.map(lambda graph: equalise(graph, gains), graphs))
        filters = {graph.kernel_id(node): graph.filters(node) for graph in graphs for node in graph.convolutions}
        users = {kernel: [t for t in pairs if kernel in pairs[t].noisy.graph.kernel_ids] for kernel in filters}
        moments: Moments = dict.fromkeys(filters.keys() - kernels.keys(), 0)

        def watch(task: Task) -> Moments:
            plain, noisy = pairs[task]
            own: Moments = {kernel: 0 for kernel in moments if task in some(users[kernel], MOMENT_TASKS)}
            plain.ranges = observe(plain.graph, plain.feeds, own, {})
            # Noise changes nothing before the latent, and only a little after it.
            known = {plain.graph.lineage[name]: found for name, found in plain.ranges.items()}
            noisy.ranges = observe(noisy.graph, noisy.feeds[::3], own, known)
            return own

        for start in range(0, len(pairs), threads):  # a few at a time, as each task's moments are large
            for own in list(pool.map(watch, list(pairs)[start : start + threads])):
                moments |= {kernel: moments[kernel] + moment for kernel, moment in own.items()}
        kernels |= zip(moments, pool.map(round_kernel, map(filters.get, moments), moments.values()), strict=True)
    for name, one in fits.items():
        one.weights = {node.input[1]: kernels[one.graph.kernel_id(node)] for node in one.graph.convolutions}
        if earlier:
            one.ranges = {tensor: found.joined(earlier.ranges[name][tensor]) for tensor, found in one.ranges.items()}
    shared = {kernel: kernels[kernel] for kernel in filters if len(users[kernel]) > 1 or len(pairs) == 1}
    return pairs, Quantisation(gains, shared, {name: one.ranges for name, one in fits.items()})


def some(items: list[Item], count: int, turn: int = 0) -> list[Item]:
    step = -(-len(items) // count)
    return items[turn % step :: step]


def _float_graphs(bundle: Bundle, examples: dict[Task, list[Example]]) -> dict[Task, Pair]:
    known: dict[bytes, np.ndarray] = {}
    with backend_of_kind(bundle, FP32, 1) as backend:

        def feed(slices: Slices, window: Window, draw: Draw | None) -> dict[str, np.ndarray]:
            inputs = backend.inputs(slices, window, draw)
            if draw and bundle.network.draw_steps:  # the ranges must hold for the furthest protocol
                inputs["noise"][:, -1] = LATENT_LIMIT * np.sign(inputs["noise"][:, -1])
            return inputs

        def load(task: Task, draw: Draw | None) -> Fit:
            places = [(e.slices, window) for e in examples[task] for window in backend.windows(e.slices)]
            feeds = [feed(*place, draw and draw._replace(number=number)) for number, place in enumerate(places)]
            return Fit(Topology(whole_model(bundle.content(Graph(task, FP32, draw is not None))), known), feeds)

        return {task: Pair(load(task, None), load(task, DRAW)) for task in examples}
