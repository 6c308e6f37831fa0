"""A bundle's fused graph: its file's content, read and checked. docs/bundle-format.md describes the operations."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ptrt.runtime.backends.cpu import packing
from ptrt.runtime.backends.cpu.layout import (
    FOLDED,
    LINES,
    MARGINS,
    Kernel,
    Target,
    line_bytes,
    tile_scratch,
    upsampling_rows,
)
from ptrt.runtime.backends.cpu.winograd import Form
from ptrt.runtime.bundle.graphs import TENSOR_FILES, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BundleError

POINTWISE = {"mix": Kernel.MIX, "product": Kernel.PRODUCT, "clip": Kernel.CLIP, "exp": Kernel.EXP}


class Map(NamedTuple):
    name: str
    level: int
    channels: int
    zero: int | None
    """The byte that stands for 0, or None in a float map."""

    @property
    def pixel_bytes(self) -> int:
        return self.channels * (4 if self.zero is None else 1)


class Place(NamedTuple):
    """An address that each workspace has its own of: in a map, or in one of its buffers by name."""

    within: Map | str
    offset: int = 0


class _Layer(NamedTuple):
    key: tuple[Any, ...]
    filters: np.ndarray
    scales: np.ndarray
    biases: np.ndarray
    source: Map
    made: Map
    addend: Map | None

    def constants(self, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each filter's scale, and a bias that also cancels the source's zero and rounds the result."""
        scales, biases = (np.resize(values, len(filters)) for values in (self.scales, self.biases))
        if self.source.zero:
            biases = biases - self.source.zero * filters.sum(axis=(1, 2, 3), dtype=np.int32) * scales
        return scales, (biases + 0.5 * (self.made.zero is not None)).astype("f4")


Call = dict[str, Any]
"""Fields of a CALL. An address is a Place, or an array of constants."""
Stage = list[Call]
"""Calls that may run side by side."""


class Program:
    """The kernels trust their table, so every size in it comes from the maps' shapes as they are checked here."""

    def __init__(self, bundle: Bundle, graph: Graph, target: Target) -> None:
        content, network = bundle.content(graph), bundle.network
        self.target, self.levels, self.stride = target, network.stride.bit_length() - 1, network.stride
        self.planes = network.input_planes(graph.task, graph.noisy)
        self.outputs, self._unfolded = network.outputs, set[str]()
        self._stored, self._shared = content.tensors, TENSOR_FILES[graph.kind]
        self._maps: dict[str, Map] = {}
        self._packed: dict[tuple[Any, ...], Any] = {}  # the sampler's steps share their weights
        self.scratch_bytes = 0
        """What each thread needs."""
        self.steady: list[Stage] = [
            [_call(kernel, level, source=Place("mask"), other=Place("scratch"), side=MARGINS[level > 0])]
            for level in range(self.levels)
            for kernel in (Kernel.OUTLINE, Kernel.OUTLINE_TILES)
        ]
        """What noise does not reach, so that one run of it serves every draw."""
        self.drawn: list[Stage] = []
        reached = {"noise"}
        try:
            for operation in json.loads(content.graph):
                if reached.intersection(operation["inputs"]):
                    reached.add(operation["output"])
                stages = self.drawn if operation["output"] in reached else self.steady
                stages += self._translate(**{name: self._number(value) for name, value in operation.items()})
            _require(self._unfolded == set(self.outputs))
        except (KeyError, TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise BundleError(
                f"{bundle.folder}: {graph.name} is not a valid graph ({error}); calibrate it again"
            ) from error
        del self._stored, self._packed

    def _translate(self, op: str, inputs: list[str], output: str, **settings: Any) -> list[Stage]:
        if op == "fold":
            _require(isinstance(settings["plane"], int) and 0 <= settings["plane"] < self.planes[inputs[0]])
            made = self._new(output, 0, FOLDED, None)
            return [[_call(Kernel.FOLD, 0, source=Place(inputs[0]), target=Place(made), side=settings["plane"])]]
        maps = [self._maps[name] for name in inputs]
        if op == "convolve":
            return self._convolve(output, *maps, **settings)
        _require(all(given.zero is None for given in maps))
        if op == "unfold":
            self._unfolded.add(output)
            return [[_call(Kernel.UNFOLD, 0, source=Place(maps[0]), target=Place(output))]]
        if op == "quantise":
            made = self._new(output, 0, FOLDED * len(maps), settings["zero"])
            terms = {"a": 1 / settings["scale"], "b": settings["zero"] + 0.5}
            parts = [_pointwise(Kernel.QUANTISE, [one], made, FOLDED * n, **terms) for n, one in enumerate(maps)]
            return [*([part] for part in parts), [_border(made)]]
        made = self._new(output, 0, FOLDED, None)
        return [[_pointwise(POINTWISE[op], maps, made, 0, a=settings.get("a", 0), b=settings.get("b", 0))]]

    def _convolve(self, output: str, source: Map, addend: Map | None = None, **settings: Any) -> list[Stage]:
        stride, upsample = settings["stride"], bool(settings["upsample"])
        filters = self._array(settings["weights"], "i1")
        channels, inputs, side, other_side = filters.shape
        made = self._new(output, source.level + (stride == 2) - upsample, channels, settings["zero"])
        _require(source.zero is not None and inputs == source.channels and side == other_side)
        _require((stride, side) == (1, 2) if upsample else stride in (1, 2) and side in (1, 3))
        _require(addend is None or (addend[1:3] == made[1:3] and None not in (addend.zero, made.zero)))
        _require((channels, made.level) == (FOLDED, 0) if made.zero is None else channels % 16 == 0)
        _require(made.zero is not None or not upsample)
        blank = self._array(settings["blank"], "<f4").reshape(channels)
        blank = blank.copy() if made.zero is None else blank.round().clip(0, 255).astype(np.uint8)
        scales, biases = (self._array(settings[name], "<f4").reshape(channels) for name in ("scales", "biases"))
        layer = _Layer(
            (repr(settings["weights"]), stride, made.zero is None), filters, scales, biases, source, made, addend
        )
        tiled = side == 3 and made.zero is not None and inputs >= self.target.fewest_tiled_inputs
        forms = self.target.forms if tiled else ()
        form = next((form for form in forms if form.stride == stride and form.is_exact(filters)), None)
        calls = [self._in_tiles(layer, form)] if form else self._directly(layer, stride, upsample)
        shared = {"source": Place(source), "source_bytes": inputs, "a": float(settings.get("addend_scale", 0))}
        fill = _call(Kernel.FILL_OUTSIDE, made.level, source=blank, target=Place(made), target_step=made.pixel_bytes)
        return [[call | shared for call in calls], [fill] if made.zero is None else [fill, _border(made)]]

    def _directly(self, layer: _Layer, stride: int, upsample: bool) -> Iterator[Call]:
        source, made, addend = layer.source, layer.made, layer.addend
        self.scratch_bytes = max(self.scratch_bytes, LINES * line_bytes(layer.filters[0].size))
        for row, part in enumerate(upsampling_rows(layer.filters) if upsample else [layer.filters]):
            scales, biases = layer.constants(part)
            for kernel, block, first, count in self._blocks(len(part), made):
                chosen = slice(first, first + count)
                if (key := (*layer.key, row, first)) not in self._packed:
                    self._packed[key] = packing.packed_filters(packing.padded(part[chosen], count), block, self.target)
                yield _call(
                    kernel,
                    source.level if upsample else made.level,
                    target=Place(made, first),
                    other=Place(addend, first) if addend else 0,
                    weights=self._packed[key],
                    scales=packing.padded(scales[chosen], count),
                    biases=packing.padded(biases[chosen], count),
                    side=part.shape[-1],
                    outputs=count,
                    source_step=source.channels * stride,
                    target_step=made.pixel_bytes * (1 + upsample),
                    target_down=made.pixel_bytes * row,
                )

    def _in_tiles(self, layer: _Layer, form: Form) -> Call:
        made, (scales, biases) = layer.made, layer.constants(layer.filters)
        block = next(size for size in self.target.blocks if made.channels % size == 0)
        *_, needed = tile_scratch(self.target.chunk, form.side, block, layer.source.channels)
        self.scratch_bytes = max(self.scratch_bytes, needed)
        if layer.key not in self._packed:
            self._packed[layer.key] = packing.packed_positions(layer.filters, block, form)
        return _call(
            Kernel.of_tiles(form, block),
            made.level,
            pixels=Place(f"tiles {made.level}"),
            target=Place(made),
            other=Place(layer.addend) if layer.addend else 0,
            weights=self._packed[layer.key],
            scales=scales / np.float32(form.gain),
            biases=biases,
            outputs=made.channels,
        )

    def _blocks(self, outputs: int, made: Map) -> Iterator[tuple[Kernel, int, int, int]]:
        """A kernel, its block, its first output and its count of them, until all are covered."""
        if made.zero is None:
            yield Kernel.HEAD, self.target.lanes, 0, self.target.lanes
            return
        first = 0
        while first < outputs:
            block = next(size for size in self.target.blocks if size <= outputs - first)
            # A call of one block keeps its weights in the cache, but inputs that are widened should serve many.
            count = (outputs - first) // block * block if self.target.term_bytes == 2 else block
            yield Kernel[f"CONVOLVE_{block}"], block, first, count
            first += count

    def _new(self, name: str, level: int, channels: int, zero: int | None) -> Map:
        _require(name not in self._maps and 0 <= level < self.levels and channels > 0 and zero in (None, *range(256)))
        self._maps[name] = Map(name, level, channels, zero)
        return self._maps[name]

    def _array(self, stored: dict[str, Any], kind: str) -> np.ndarray:
        content, shape = self._stored[stored.get("file", self._shared)], stored["shape"]
        return np.frombuffer(content, kind, math.prod(shape), stored["offset"]).reshape(shape)

    def _number(self, value: Any) -> Any:
        """A setting that differs from task to task is stored as an array with no axes."""
        if not isinstance(value, dict) or value["shape"]:
            return value
        number = float(self._array(value, "<f8"))
        return int(number) if number.is_integer() else number


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its operations do not fit together")


def _call(kernel: Kernel, level: int, **fields: Any) -> Call:
    listed = "tiles" if kernel == Kernel.OUTLINE_TILES else "pixels"
    return {"kernel": kernel, "level": level, "pixels": Place(f"{listed} {level}"), **fields}


def _pointwise(kernel: Kernel, maps: list[Map], made: Map, offset: int, **terms: float) -> Call:
    places = {"source": Place(maps[0]), "other": Place(maps[-1]), "target": Place(made, offset)}
    return _call(kernel, 0, **places, target_step=made.pixel_bytes, **{name: float(n) for name, n in terms.items()})


def _border(made: Map) -> Call:
    zeros = np.full(made.channels, made.zero, np.uint8)
    return _call(Kernel.FILL_BORDER, made.level, source=zeros, target=Place(made), target_step=made.pixel_bytes)
