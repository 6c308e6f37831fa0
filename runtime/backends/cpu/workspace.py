"""One thread's memory for a program, and the table of calls that points into it."""

import numpy as np

from ptrt.runtime.backends.cpu.compiler import compiled
from ptrt.runtime.backends.cpu.layout import CALL
from ptrt.runtime.backends.cpu.program import CACHE_LINE, Map, Place, Program, aligned_bytes
from ptrt.runtime.imaging.slices import MAX_SIDE

MAX_PITCH = MAX_SIDE // 2 + 1


class Workspace:
    def __init__(self, program: Program) -> None:
        self._program, self._run = program, compiled(program.target)  # the program owns the constants
        sizes = {name: 4 * count * MAX_SIDE**2 for name, count in program.planes.items()}
        sizes |= dict.fromkeys(program.outputs, 4 * MAX_SIDE**2)
        sizes |= dict.fromkeys(["mask", "scratch"], MAX_SIDE**2)
        sizes |= {f"pixels {level}": 8 + MAX_SIDE**2 for level in range(program.levels)}
        self._buffers = {name: aligned_bytes(size) for name, size in sizes.items()}
        self._maps: list[np.ndarray] = []
        starts: dict[Map | str, int] = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
        starts |= self._place_maps()

        def resolve(value: object) -> object:
            if isinstance(value, Place):
                return starts[value.within] + value.offset
            return value.ctypes.data if isinstance(value, np.ndarray) else value

        rows = [tuple(resolve(call.get(field, 0)) for field in CALL.names or ()) for call in program.calls]
        self._table = np.array(rows, CALL)

    def _place_maps(self) -> dict[Map | str, int]:
        """Each map takes over the memory of the last one of its size that died, which is still in the cache."""
        uses = [
            [value.within for value in call.values() if isinstance(value, Place) and isinstance(value.within, Map)]
            for call in self._program.calls
        ]
        last_use = {used: number for number, maps in enumerate(uses) for used in maps}
        starts: dict[Map | str, int] = {}
        free: dict[tuple[int, int], list[int]] = {}
        for number, maps in enumerate(uses):
            for used in maps:
                if used not in starts:
                    spare = free.setdefault((used.level, used.pixel_bytes), [])
                    starts[used] = spare.pop() if spare else self._allocate(used)
            for used in dict.fromkeys(maps):
                if last_use[used] == number:
                    free[used.level, used.pixel_bytes].append(starts[used])
        return starts

    def _allocate(self, made: Map) -> int:
        before = -(-(MAX_PITCH + 1) * made.pixel_bytes // CACHE_LINE) * CACHE_LINE
        rows = (MAX_SIDE >> (made.level + 1)) + 2
        self._maps.append(aligned_bytes(before + rows * MAX_PITCH * made.pixel_bytes))
        return self._maps[-1].ctypes.data + before

    def plane(self, name: str, height: int, width: int) -> np.ndarray:
        """An input to fill before `run`: `stack` or `noise` as [planes, height, width], or `mask`."""
        if name == "mask":
            return self._buffers[name][: height * width].view(bool).reshape(height, width)
        count = self._program.planes.get(name, 1)
        return self._buffers[name].view(np.float32)[: count * height * width].reshape(count, height, width)

    def run(self, height: int, width: int) -> list[np.ndarray]:
        """The outputs, which the next run overwrites."""
        if not all(0 < side <= MAX_SIDE and side % self._program.stride == 0 for side in (height, width)):
            raise ValueError(f"a window of {height} x {width} does not suit the network")
        self._run(self._table.ctypes.data, len(self._table), height // 2, width // 2)
        return [self.plane(name, height, width) for name in self._program.outputs]
