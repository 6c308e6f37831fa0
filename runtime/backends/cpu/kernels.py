"""The kernels around the convolutions, and `run`, which takes one slice through a table of calls to them all."""

from collections.abc import Callable
from functools import partial
from itertools import product

from llvmlite import ir

from ptrt.runtime.backends.cpu.arguments import Call, field, to_bytes
from ptrt.runtime.backends.cpu.convolutions import convolve, convolve_tiles
from ptrt.runtime.backends.cpu.language import BYTE, FLOAT, INT, LONG, SHORT, Function, Value, joined, vector
from ptrt.runtime.backends.cpu.layout import CALL, FOLDED, MARGINS, Kernel, Target
from ptrt.runtime.backends.cpu.winograd import TILE

PIXEL = vector(FLOAT, FOLDED)
PIXEL_BYTES = 4 * FOLDED
EXP_SQUARINGS = 6


def outline(size: int, call: Call) -> None:
    """List squares of `size` pixels that cover what is near the brain. `source` is the mask; `other`, scratch.

    Each starts at the first column that still needs one. With single pixels, all the others follow them in the list.
    """
    code, (mask, pixels, level, margin) = call.code, call.fields("source pixels level side")
    _, height, width, _ = code.arguments
    scratch, reach = call["other"], max(MARGINS)
    pitch = call.width + 2 * reach
    occupied = scratch + pitch * reach + reach
    if size == 1:  # tiles are listed next, from the same marks
        with code.loop((call.height + 2 * reach + TILE) * pitch, 8) as words:
            (scratch + words.index).store(code.constant(LONG))
        with code.loop(height) as rows, code.loop(width) as columns:
            block = mask + (rows.index * width * 2 + columns.index) * 2
            with code.when((block.load(SHORT) | (block + width * 2).load(SHORT)).test("!=", 0)):
                (occupied + (rows.index >> level) * pitch + (columns.index >> level)).store(code.constant(BYTE, 1))

    # Eight bytes are read at once, and those past the margin are dropped.
    within = code.constant(LONG, 2**56 - 1) >> (code.constant(LONG, 6) - margin * 2) * 8
    with code.loop(call.height, size, [code.constant(LONG), call.height * call.width - 1]) as rows:
        with code.loop(call.width, 1, [*rows.carried, code.constant(LONG)]) as columns:
            corner = occupied + (rows.index - margin) * pitch + columns.index - margin
            found, (front, back, uncovered) = code.constant(LONG), columns.carried
            for line in range(2 * reach + size):
                found |= (corner + (margin * 2 + (size - 1)).at_most(line) * pitch).load(LONG)
            starts = (found & within).test("!=", 0) & columns.index.test(">=", uncovered)
            for end in (front, back):
                (pixels + 8 + end * 4).store((rows.index * call.pitch + columns.index).convert("trunc", INT))
            near = starts.convert("zext", LONG)
            columns.carried = [front + near, back + near - 1, starts.choose(columns.index + size, uncovered)]
        rows.carried = columns.carried[:2]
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
    """Its one entry is run(table, count, height, width, scratch, progress), where the size is level 0's.

    `progress` counts the calls taken and those ended. Threads that are given the same one share the table. None takes
    a call before it can start, so a thread that loses its core holds up the others only once.
    """
    writers: dict[Kernel, Callable[[Call], None]] = {
        Kernel.OUTLINE: partial(outline, 1),
        Kernel.OUTLINE_TILES: partial(outline, TILE),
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
        **{Kernel[f"CONVOLVE_{block}"]: partial(convolve, target, block) for block in target.blocks},
        **{
            Kernel.of_tiles(form, block): partial(convolve_tiles, target, form, block)
            for form, block in product(target.forms, target.blocks)
        },
    }
    module, functions = ir.Module(), {}
    for kernel, write in writers.items():
        with Function(module, kernel.name, 4) as functions[kernel]:
            write(Call(functions[kernel]))
    with Function(module, "run", 6) as code:
        table, count, height, width, scratch, progress = code.arguments
        with code.until(progress.load_shared, lambda taken: taken.test(">=", count)) as taken:
            call, ended = table + taken * CALL.itemsize, progress + 8
            ready = ended.load_shared().test(">=", field(call, "after"))
            with code.when(ready), code.when(progress.swap_shared(taken, taken + 1)):
                for kernel, function in functions.items():
                    with code.when(field(call, "kernel").test("==", int(kernel))):
                        code.call(function, call, height, width, scratch)
                ended.add_shared(1)
    return module
