"""The kernels, and `run`, which takes one slice through a table of calls to them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from llvmlite import ir

from ptrt.runtime.backends.cpu.language import BYTE, FLOAT, INT, LONG, SHORT, Function, Value, joined, vector
from ptrt.runtime.backends.cpu.layout import CALL, DEPTH, FOLDED, MARGINS, PAIRED_DOT, Kernel, Target

PIXEL = vector(FLOAT, FOLDED)
PIXEL_BYTES = 4 * FOLDED
EXP_SQUARINGS = 6


class Call:
    """A kernel's arguments: the fields of its CALL, and the size of the level that it works on."""

    def __init__(self, code: Function) -> None:
        self.code = code
        self._address, height, width = code.arguments
        self.pitch, self.height, self.width = width + 1, height >> self["level"], width >> self["level"]

    def __getitem__(self, field: str) -> Value:
        assert CALL.fields is not None
        kind, offset = CALL.fields[field][:2]
        return (self._address + offset).load(FLOAT if kind.kind == "f" else LONG)

    def fields(self, names: str) -> list[Value]:
        return [self[name] for name in names.split()]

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


def dot(target: Target, total: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane the products of four unsigned bytes with that lane's four signed ones."""
    activations = activations.spread(target.lanes).reinterpret(weights.type)
    if target.dot == PAIRED_DOT:
        # AVX2's product of bytes saturates, so the even bytes and the odd ones are multiplied as 16-bit numbers.
        a, w = (values.reinterpret(vector(SHORT, 2 * target.lanes)) for values in (activations, weights))
        for pair in ((a & 255, (w << 8) >> 8), ((a >> 8) & 255, w >> 8)):
            total += total.code.intrinsic(PAIRED_DOT, *pair, result=total.type)
        return total
    if target.dot:
        return total.code.intrinsic(target.dot, total, activations, weights)
    products = activations.convert("zext", INT) * weights.convert("sext", INT)
    for term in range(DEPTH):
        total += products.shuffle(products, range(term, DEPTH * target.lanes, DEPTH))
    return total


def convolve(target: Target, block: int, call: Call, *, head: bool = False) -> None:
    """`block` outputs of a whole layer, at the pixels near the brain. A head gives a float map, the others bytes.

    target = sum * scales + biases + a * other. Clipping to a byte performs the ReLU.
    """
    code, vectors = call.code, block // target.lanes
    pixels, side, channels, weights, other = call.fields("pixels side source_bytes weights other")
    source_step, target_step, other_scale = call.fields("source_step target_step a")
    corner = call["source"] - (side >> 1) * (call.pitch + 1) * channels
    down, count, span = call["target_down"] * call.pitch, pixels.load(LONG), side * channels
    results, scales, biases = call["target"] + down, call["scales"], call["biases"]

    with code.when(count.test(">", 0)), code.loop(count, target.tile) as tile:
        # A last, short tile repeats its last pixel.
        indices = [call.listed(pixels, (tile.index + n).at_most(count - 1)) for n in range(target.tile)]
        starts = [corner + index * source_step for index in indices]
        with code.loop(
            side, 1, [weights, *[code.constant(vector(INT, target.lanes))] * (target.tile * vectors)]
        ) as rows:
            lines = [start + rows.index * call.pitch * channels for start in starts]
            with code.loop(span, DEPTH, rows.carried) as terms:
                at, *sums = terms.carried
                size = DEPTH * target.lanes
                filters = [(at + n * size).load(vector(BYTE, size)) for n in range(vectors)]
                inputs = [(line + terms.index).load(INT) for line in lines]
                sums = [dot(target, total, inputs[n // vectors], filters[n % vectors]) for n, total in enumerate(sums)]
                terms.carried = [at + vectors * size, *sums]
            rows.carried = terms.carried

        def finish(adding: bool) -> None:
            scale, bias = (address.load(vector(FLOAT, block)) for address in (scales, biases))
            for n in range(target.tile):
                # Read again, since holding the indices through the loop above would spill its registers.
                place = call.listed(pixels, (tile.index + n).at_most(count - 1)) * target_step
                values = joined(sums[n * vectors : (n + 1) * vectors]).convert("sitofp", FLOAT) * scale + bias
                if adding:
                    addend = (other + down + place).load(vector(BYTE, block))
                    values += addend.convert("zext", INT).convert("sitofp", FLOAT) * other_scale
                (results + place).store(values.shuffle(values, range(FOLDED)) if head else to_bytes(values))

        if head:
            return finish(False)
        with code.builder.if_else(other.test("!=", 0).raw) as branches:
            for adding, branch in zip((True, False), branches, strict=True):
                with branch:
                    finish(adding)


def outline(call: Call) -> None:
    """List a level's pixels, those near the brain first. `source` is the slice's mask, and `other` is scratch."""
    code, (mask, pixels, level, margin) = call.code, call.fields("source pixels level side")
    _, height, width = code.arguments
    scratch, reach = call["other"], max(MARGINS)
    pitch = call.width + 2 * reach
    with code.loop((call.height + 2 * reach) * pitch, 8) as words:
        (scratch + words.index).store(code.constant(LONG))
    occupied = scratch + pitch * reach + reach
    with code.loop(height) as rows, code.loop(width) as columns:
        block = mask + (rows.index * width * 2 + columns.index) * 2
        with code.when((block.load(SHORT) | (block + width * 2).load(SHORT)).test("!=", 0)):
            (occupied + (rows.index >> level) * pitch + (columns.index >> level)).store(code.constant(BYTE, 1))

    # Eight bytes are read at once, and those past the margin are dropped.
    within = code.constant(LONG, 2**56 - 1) >> (code.constant(LONG, 3) - margin) * 16
    with code.loop(call.height, 1, [code.constant(LONG), call.height * call.width - 1]) as rows:
        with code.loop(call.width, 1, rows.carried) as columns:
            corner = occupied + (rows.index - margin) * pitch + columns.index - margin
            found = code.constant(LONG)
            for line in range(2 * reach + 1):
                found |= (corner + (margin * 2).at_most(line) * pitch).load(LONG)
            near = (found & within).test("!=", 0).convert("zext", LONG)
            front, back = columns.carried
            for end in (front, back):
                (pixels + 8 + end * 4).store((rows.index * call.pitch + columns.index).convert("trunc", INT))
            columns.carried = [front + near, back + near - 1]
        rows.carried = columns.carried
    pixels.store(rows.carried[0])


def _block_rows(call: Call, plane: Value, row: Value, column: Value) -> tuple[Value, Value]:
    """The addresses of the two rows of a pixel's 2 x 2 block in a float plane of the slice's size."""
    upper = plane + (row * call.width * 2 + column) * 8
    return upper, upper + call.width * 8


def fold(call: Call) -> None:
    """Plane number `side` of `source`, as a float map."""
    plane, target = call["source"] + call["side"] * call.height * call.width * PIXEL_BYTES, call["target"]
    with call.each_pixel() as (row, column, index):
        halves = [line.load(vector(FLOAT, 2)) for line in _block_rows(call, plane, row, column)]
        (target + index * PIXEL_BYTES).store(joined(halves))


def unfold(call: Call) -> None:
    source, plane = call.fields("source target")
    with call.each_pixel() as (row, column, index):
        for half, line in enumerate(_block_rows(call, plane, row, column)):
            line.store((source + index * PIXEL_BYTES + 8 * half).load(vector(FLOAT, 2)))


def pointwise(formula: Callable[[Value, Value, Value, Value], Value], call: Call) -> None:
    """target = formula(source, other, a, b), of float maps."""
    source, other, target, step, a, b = call.fields("source other target target_step a b")
    with call.each_pixel() as (_, _, index):
        x, y = ((address + index * PIXEL_BYTES).load(PIXEL) for address in (source, other))
        (target + index * step).store(formula(x, y, a, b))


def exponential(x: Value) -> Value:
    """Within 1e-4 for |x| < 10. LLVM's own would call the C library, a value at a time."""
    x *= 2.0**-EXP_SQUARINGS
    power = (((x * (1 / 24) + 1 / 6) * x + 0.5) * x + 1.0) * x + 1.0
    for _ in range(EXP_SQUARINGS):
        power *= power
    return power


def fill(places: Callable[[Call, Callable[[Value], None]], None], call: Call) -> None:
    """Copy the pixel at `source` to some places of a map. Sizes are multiples of 4 bytes, and mostly of 16."""
    code, (source, target, size) = call.code, call.fields("source target target_step")
    with code.builder.if_else((size & 15).test("==", 0).raw) as branches:
        for piece, branch in zip((16, 4), branches, strict=True):

            def copy(index: Value, piece: int = piece) -> None:
                with code.loop(size, piece) as part:
                    (target + index * size + part.index).store((source + part.index).load(vector(BYTE, piece)))

            with branch:
                places(call, copy)


def border(call: Call, visit: Callable[[Value], None]) -> None:
    with call.code.loop(call.width + 2) as columns:
        visit(columns.index - call.pitch - 1)
        visit(columns.index + call.height * call.pitch - 1)
    with call.code.loop(call.height) as rows:
        visit(rows.index * call.pitch - 1)
        visit(rows.index * call.pitch + call.width)


def outside(call: Call, visit: Callable[[Value], None]) -> None:
    pixels = call["pixels"]
    near = pixels.load(LONG)
    far = call.height * call.width - near
    with call.code.when(far.test(">", 0)), call.code.loop(far) as loop:
        visit(call.listed(pixels, near + loop.index))


def build(target: Target) -> ir.Module:
    """Its one entry is run(table, count, height, width), where the size is level 0's."""
    writers: dict[Kernel, Callable[[Call], None]] = {
        Kernel.OUTLINE: outline,
        Kernel.FOLD: fold,
        Kernel.UNFOLD: unfold,
        Kernel.QUANTISE: partial(pointwise, lambda x, _, a, b: to_bytes((x * a + b).at_least(0.0).at_most(255.0))),
        Kernel.MIX: partial(pointwise, lambda x, y, a, b: x * a + y * b),
        Kernel.PRODUCT: partial(pointwise, lambda x, y, *_: x * y),
        Kernel.CLIP: partial(pointwise, lambda x, _, a, b: x.at_least(a).at_most(b)),
        Kernel.EXP: partial(pointwise, lambda x, *_: exponential(x)),
        Kernel.FILL_BORDER: partial(fill, border),
        Kernel.FILL_OUTSIDE: partial(fill, outside),
        Kernel.HEAD: partial(convolve, target, target.lanes, head=True),
        **{Kernel(block): partial(convolve, target, block) for block in target.blocks},
    }
    module, functions = ir.Module(), {}
    for kernel, write in writers.items():
        with Function(module, kernel.name, 3) as functions[kernel]:
            write(Call(functions[kernel]))
    with Function(module, "run", 4) as code:
        table, count, height, width = code.arguments
        with code.loop(count * CALL.itemsize, CALL.itemsize) as calls:
            assert CALL.fields is not None
            wanted = (table + calls.index + CALL.fields["kernel"][1]).load(LONG)
            for kernel, function in functions.items():
                with code.when(wanted.test("==", int(kernel))):
                    code.call(function, table + calls.index, height, width)
    return module
