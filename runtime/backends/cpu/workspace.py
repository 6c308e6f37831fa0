"""One thread's memory for a program, and the tables of calls that point into it."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ptrt.runtime.backends.cpu.compiler import compiled
from ptrt.runtime.backends.cpu.layout import CACHE_LINE, CALL, OVERHANG
from ptrt.runtime.backends.cpu.packing import aligned_bytes
from ptrt.runtime.backends.cpu.program import Call, Map, Place, Program, Stage
from ptrt.runtime.imaging.slices import MAX_SIDE

MAX_PITCH = MAX_SIDE // 2 + OVERHANG


class Workspace:
    def __init__(self, program: Program) -> None:
        self._program, self._run = program, compiled(program.target)  # the program owns the constants
        sizes = {name: 4 * count * MAX_SIDE**2 for name, count in program.planes.items()}
        sizes |= dict.fromkeys(program.outputs, 4 * MAX_SIDE**2)
        sizes |= dict.fromkeys(["mask", "scratch"], MAX_SIDE**2)
        sizes |= {f"{of} {level}": 8 + MAX_SIDE**2 for level in range(program.levels) for of in ("pixels", "tiles")}
        self._buffers = {name: aligned_bytes(size) for name, size in sizes.items()}
        self._maps: list[np.ndarray] = []
        self._starts: dict[Map | str, int] = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
        self._starts |= self._place_maps()
        self._tables: dict[tuple[bool, int], np.ndarray] = {}
        self._scratch: list[np.ndarray] = []

    def _table(self, stages: list[Stage], threads: int) -> np.ndarray:
        """Several threads each get about two parts of a layer."""

        def resolve(value: object) -> object:
            if isinstance(value, Place):
                return self._starts[value.within] + value.offset
            return value.ctypes.data if isinstance(value, np.ndarray) else value

        calls: list[Call] = []
        for stage in stages:
            is_shared = threads > 1 and "weights" in stage[0]
            halvings = max(0, math.ceil(math.log2(2 * threads / len(stage)))) * is_shared
            sharing = {"after": len(calls), "halvings": halvings}
            calls += [call | sharing | {"part": part} for call in stage for part in range(2**halvings)]
        return np.array([tuple(resolve(call.get(field, 0)) for field in CALL.names or ()) for call in calls], CALL)

    def _place_maps(self) -> dict[Map | str, int]:
        """Each map takes over the memory of the last one of its size that died, which is still in the cache."""
        places = (
            [value for call in stage for value in call.values() if isinstance(value, Place)]
            for stage in self._program.steady + self._program.drawn
        )
        uses = [[place.within for place in stage if isinstance(place.within, Map)] for stage in places]
        last_use = {used: number for number, maps in enumerate(uses) for used in maps}
        steady = len(self._program.steady)
        read_by_each_draw = {used for maps in uses[:steady] for used in maps if last_use[used] >= steady}
        starts: dict[Map | str, int] = {}
        free: dict[tuple[int, int], list[int]] = {}
        for number, maps in enumerate(uses):
            for used in maps:
                if used not in starts:
                    spare = free.setdefault((used.level, used.pixel_bytes), [])
                    starts[used] = spare.pop() if spare else self._allocate(used)
            for used in dict.fromkeys(maps):
                if last_use[used] == number and used not in read_by_each_draw:
                    free[used.level, used.pixel_bytes].append(starts[used])
        return starts

    def _allocate(self, made: Map) -> int:
        before = -(-(MAX_PITCH + 1) * made.pixel_bytes // CACHE_LINE) * CACHE_LINE
        rows = (MAX_SIDE >> (made.level + 1)) + 2 * OVERHANG + 2  # for the border, and a tile that overhangs it
        self._maps.append(aligned_bytes(before + rows * MAX_PITCH * made.pixel_bytes))
        return self._maps[-1].ctypes.data + before

    def plane(self, name: str, height: int, width: int) -> np.ndarray:
        """An input to fill before a run: `stack` or `noise` as [planes, height, width], or `mask`."""
        if name == "mask":
            return self._buffers[name][: height * width].view(bool).reshape(height, width)
        count = self._program.planes.get(name, 1)
        return self._buffers[name].view(np.float32)[: count * height * width].reshape(count, height, width)

    def shares(self, height: int, width: int, threads: int = 1, *, drawn: bool = False) -> list[Callable[[], None]]:
        """A function for each of so many threads. Together they run the program's steady part, or its drawn one."""
        if not all(0 < side <= MAX_SIDE and side % self._program.stride == 0 for side in (height, width)):
            raise ValueError(f"a window of {height} x {width} does not suit the network")
        if (drawn, threads) not in self._tables:
            self._tables[drawn, threads] = self._table(self._program.drawn if drawn else self._program.steady, threads)
        while len(self._scratch) < threads:
            self._scratch.append(aligned_bytes(self._program.scratch_bytes))
        table, progress = self._tables[drawn, threads], np.zeros(2, np.int64)

        def run(scratch: np.ndarray) -> None:
            self._run(table.ctypes.data, len(table), height // 2, width // 2, scratch.ctypes.data, progress.ctypes.data)

        return [partial(run, scratch) for scratch in self._scratch[:threads]]

    def outputs(self, height: int, width: int) -> list[np.ndarray]:
        """The next run overwrites them."""
        return [self.plane(name, height, width) for name in self._program.outputs]
