"""The two convolution kernels. Both give target = sum * scales + biases + a * other, and clipping performs the ReLU."""

from collections.abc import Callable, Sequence

from ptrt.runtime.backends.cpu.arguments import Call, to_bytes
from ptrt.runtime.backends.cpu.language import BYTE, FLOAT, INT, LONG, SHORT, Value, joined, vector
from ptrt.runtime.backends.cpu.layout import CACHE_LINE, DEPTH, FOLDED, PAIRED_DOT, TILE_BYTES, Target
from ptrt.runtime.core import winograd
from ptrt.runtime.core.winograd import POSITIONS

TILES_AT_ONCE = 6  # in registers
OUTPUT_LANES = 16
ROUNDED_PRODUCT = {8: "llvm.x86.avx2.pmul.hr.sw", 16: "llvm.x86.avx512.pmul.hr.sw.512"}


def _dot(target: Target, total: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane the products of its unsigned activations with its signed weights."""
    if target.dot == PAIRED_DOT:
        return total + total.code.intrinsic(PAIRED_DOT, activations, weights, result=total.type)
    if target.dot:
        # LLVM 20 declares these operands as words, and later releases upgrade that.
        return total.code.intrinsic(
            target.dot, total, *(part.reinterpret(total.type) for part in (activations, weights))
        )
    products = activations.convert("zext", INT) * weights.convert("sext", INT)
    for term in range(DEPTH):
        total += products.shuffle(products, range(term, DEPTH * target.lanes, DEPTH))
    return total


def _scaled(target: Target, values: Value, multipliers: Value) -> Value:
    """round(values × multipliers / UNIT), of 16-bit numbers."""
    if target.dot:
        return values.code.intrinsic(ROUNDED_PRODUCT[target.lanes], values + values, multipliers)
    products = values.convert("sext", INT) * multipliers.convert("sext", INT)
    return ((products + winograd.UNIT // 2) >> (winograd.UNIT.bit_length() - 1)).convert("trunc", SHORT)


def _accumulate(
    target: Target, lines: Sequence[Value], span: Value, carried: Sequence[Value], *, of_bytes: bool
) -> list[Value]:
    """Multiply `span` bytes of each line by the weights. `carried` is their address, then each line's sums."""
    size, vectors = DEPTH * target.lanes, (len(carried) - 1) // len(lines)
    terms = vector(SHORT if target.term_bytes == 2 else BYTE, size // target.term_bytes)
    with span.code.loop(span, DEPTH, carried) as loop:
        at, *sums = loop.carried
        rounds = target.term_bytes if of_bytes else 1
        filters = [[(at + (r * vectors + n) * size).load(terms) for n in range(vectors)] for r in range(rounds)]
        for row, line in enumerate(lines):
            read = (line + loop.index).load(INT).spread(target.lanes).reinterpret(terms)
            for inputs, weights in zip(
                [read & 255, (read >> 8) & 255] if rounds == 2 else [read], filters, strict=True
            ):
                for n in range(row * vectors, (row + 1) * vectors):
                    sums[n] = _dot(target, sums[n], inputs, weights[n % vectors])
        loop.carried = [at + rounds * vectors * size, *sums]
    return loop.carried


def _with_and_without_addend(call: Call, finish: Callable[[Callable[[Value, Value], Value]], None]) -> None:
    """Write `finish` twice. It is given a function of some values and their offset in the map."""
    other, scale = call.fields("other a")

    def with_addend(values: Value, offset: Value) -> Value:
        addend = (other + offset).load(vector(BYTE, values.type.count))
        return values + addend.convert("zext", INT).convert("sitofp", FLOAT) * scale

    with call.code.builder.if_else(other.test("!=", 0).raw) as (adding, plain):
        with adding:
            finish(with_addend)
        with plain:
            finish(lambda values, _: values)


def convolve(target: Target, block: int, call: Call, *, head: bool = False) -> None:
    """`block` outputs of a whole layer, at the pixels near the brain. A head gives a float map, the others bytes."""
    code, vectors, (pixels, count) = call.code, block // target.lanes, call.own_part()
    side, channels, weights, source_step, target_step = call.fields("side source_bytes weights source_step target_step")
    corner = call["source"] - (side >> 1) * (call.pitch + 1) * channels
    down, span = call["target_down"] * call.pitch, side * channels
    results, scales, biases = call.fields("target scales biases")

    with code.when(count.test(">", 0)), code.loop(count, target.tile) as tile:

        def index(n: int) -> Value:
            """A last, short tile repeats its last pixel."""
            return call.listed(pixels, (tile.index + n).at_most(count - 1))

        starts = [corner + index(n) * source_step for n in range(target.tile)]
        zeros = [code.constant(vector(INT, target.lanes))] * (target.tile * vectors)
        with code.loop(side, 1, [weights, *zeros]) as rows:
            lines = [start + rows.index * call.pitch * channels for start in starts]
            rows.carried = _accumulate(target, lines, span, rows.carried, of_bytes=True)
        sums = rows.carried[1:]

        def finish(add: Callable[[Value, Value], Value]) -> None:
            scale, bias = (address.load(vector(FLOAT, block)) for address in (scales, biases))
            for n in range(target.tile):
                # Read again, since holding the indices through the loop above would spill its registers.
                place = index(n) * target_step + down
                values = joined(sums[n * vectors : (n + 1) * vectors]).convert("sitofp", FLOAT) * scale + bias
                values = add(values, place)
                (results + place).store(values.shuffle(values, range(FOLDED)) if head else to_bytes(values))

        if head:
            finish(lambda values, _: values)
        else:
            _with_and_without_addend(call, finish)


def _transformed(matrix: Sequence[Sequence[float]], tile: Sequence[Value]) -> list[Value]:
    """Apply a matrix of zeros and signs down the columns of a 4 x 4 tile, and then along its rows."""

    def combine(signs: Sequence[float], terms: Sequence[Value]) -> Value:
        total, *added = (term for sign, term in zip(signs, terms, strict=True) if sign > 0)
        total = sum(added, total)
        for term in (term for sign, term in zip(signs, terms, strict=True) if sign < 0):
            total -= term
        return total

    columns = [[combine(signs, tile[column::4]) for signs in matrix] for column in range(4)]
    return [combine(signs, row) for row in zip(*columns, strict=True) for signs in matrix]


def convolve_tiles(target: Target, block: int, call: Call) -> None:
    """All outputs of a 3 x 3 layer by Winograd's method, at the tiles near the brain, `block` of them at a time.

    A tile may overhang a map of odd size. What it reads there reaches only what it writes there, on the border.
    """
    code, (tiles, count) = call.code, call.own_part()
    source, channels, outputs, results = call.fields("source source_bytes target_step target")
    span, sums_step = channels * target.term_bytes, POSITIONS * block * 4 + CACHE_LINE
    sums, inputs = call.scratch, call.scratch + target.chunk * sums_step

    def pixels_of(tile: Value, side: int, first: int) -> list[Value]:
        corner = call.listed(tiles, tile)
        return [corner + call.pitch * y + x for y in range(first, first + side) for x in range(first, first + side)]

    def transform_inputs(tile: Value, stored: Value) -> None:
        lanes, multipliers = 2 * target.lanes, call["multipliers"]
        pixels = [source + pixel * channels for pixel in pixels_of(tile, 4, -1)]
        with code.loop(channels, lanes) as part:
            read = [(pixel + part.index).load(vector(BYTE, lanes)).convert("zext", SHORT) for pixel in pixels]
            for position, values in enumerate(_transformed(winograd.INPUT, read)):
                multiplier = (multipliers + position * CACHE_LINE).load(values.type)
                rounded = (_scaled(target, values, multiplier) + winograd.ZEROS[position]).at_least(0).at_most(255)
                address = stored + span * position + part.index * target.term_bytes
                address.store(rounded if target.term_bytes == 2 else rounded.convert("trunc", BYTE))

    def multiply(first: Value, position: Value, tile: Value) -> None:
        constants, vectors = first * POSITIONS + position * block, range(0, 4 * block, 4 * target.lanes)
        starts = [(call["starts"] + constants * 4 + n).load(vector(INT, target.lanes)) for n in vectors]
        lines = [inputs + tile * TILE_BYTES + position * span + n * TILE_BYTES for n in range(TILES_AT_ONCE)]
        carried = [call["weights"] + constants * span, *starts * TILES_AT_ONCE]
        totals, stored = (
            iter(_accumulate(target, lines, span, carried, of_bytes=False)[1:]),
            sums + position * block * 4,
        )
        scales = [(call["scales"] + constants * 4 + n).load(vector(FLOAT, target.lanes)) for n in vectors]
        for row in range(TILES_AT_ONCE):
            for n, scale in zip(vectors, scales, strict=True):
                (stored + tile * sums_step + (row * sums_step + n)).store(next(totals).convert("sitofp", FLOAT) * scale)

    def transform_sums(tile: Value, stored: Value, first: Value, add: Callable[[Value, Value], Value]) -> None:
        kind, places = vector(FLOAT, OUTPUT_LANES), [pixel * outputs + first for pixel in pixels_of(tile, 2, 0)]
        with code.loop(code.constant(LONG, block), OUTPUT_LANES) as part:
            read = [(stored + part.index * 4 + position * block * 4).load(kind) for position in range(POSITIONS)]
            bias = (call["biases"] + (first + part.index) * 4).load(kind)
            for place, values in zip(places, _transformed(winograd.OUTPUT, read), strict=True):
                (results + place + part.index).store(to_bytes(add(values + bias, place + part.index)))

    with code.when(count.test(">", 0)), code.loop(count, target.chunk) as chunk:
        size = (count - chunk.index).at_most(target.chunk)
        with code.loop(size) as each:
            transform_inputs(chunk.index + each.index, inputs + each.index * TILE_BYTES)
        with code.loop(outputs, block) as blocks:
            # A last, short group also multiplies what earlier tiles left in the scratch, and nothing reads that.
            with code.loop(code.constant(LONG, POSITIONS)) as positions, code.loop(size, TILES_AT_ONCE) as group:
                multiply(blocks.index, positions.index, group.index)

            def finish(add: Callable[[Value, Value], Value]) -> None:
                with code.loop(size) as each:
                    transform_sums(chunk.index + each.index, sums + each.index * sums_step, blocks.index, add)

            _with_and_without_addend(call, finish)
