"""What a kernel is given."""

from collections.abc import Iterator
from contextlib import contextmanager

from ptrt.runtime.backends.cpu.language import BYTE, FLOAT, INT, LONG, Function, Value
from ptrt.runtime.backends.cpu.layout import CALL, OVERHANG


def field(call: Value, name: str) -> Value:
    assert CALL.fields is not None
    kind, offset = CALL.fields[name][:2]
    return (call + offset).load(FLOAT if kind.kind == "f" else LONG)


class Call:
    """A kernel's arguments: the fields of its CALL, the size of its level, and its thread's scratch."""

    def __init__(self, code: Function) -> None:
        self.code = code
        self._address, height, width, self.scratch = code.arguments
        self.pitch, self.height, self.width = width + OVERHANG, height >> self["level"], width >> self["level"]

    def __getitem__(self, name: str) -> Value:
        return field(self._address, name)

    def fields(self, names: str) -> list[Value]:
        return [self[name] for name in names.split()]

    def own_part(self) -> tuple[Value, Value]:
        """The part of the list that is this call's, as a list for `listed`, and its length."""
        pixels, halvings, part = self.fields("pixels halvings part")
        first, last = ((pixels.load(LONG) * end) >> halvings for end in (part, part + 1))
        return pixels + first * 4, last - first

    def listed(self, pixels: Value, position: Value) -> Value:
        return (pixels + 8 + position * 4).load(INT).convert("sext", LONG)

    @contextmanager
    def each_pixel(self) -> Iterator[tuple[Value, Value, Value]]:
        """Its row, its column and its index."""
        with self.code.loop(self.height) as rows:
            first = rows.index * self.pitch
            with self.code.loop(self.width) as columns:
                yield rows.index, columns.index, first + columns.index


def to_bytes(values: Value) -> Value:
    """Rounds down, so callers add a half."""
    return values.convert("fptosi", INT).at_least(0).at_most(255).convert("trunc", BYTE)
