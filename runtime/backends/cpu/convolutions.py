"""The two convolution kernels. Both give target = sum * scales + biases + a * other, and clipping performs the ReLU."""

from ptrt.runtime.backends.cpu.arguments import Call, to_bytes
from ptrt.runtime.backends.cpu.language import FLOAT, INT, LONG, SHORT, Value, joined, vector
from ptrt.runtime.backends.cpu.layout import FOLDED, LINES, Target, line_bytes, tile_scratch
from ptrt.runtime.backends.cpu.products import Add, accumulate, widened, with_and_without_addend
from ptrt.runtime.backends.cpu.winograd import INVERSE_OF_NINE, TILE, Form

OUTPUT_LANES = 16


def convolve(target: Target, block: int, call: Call, *, head: bool = False) -> None:
    """Some outputs of a whole layer, at the pixels near the brain. A head gives a float map, the others bytes."""
    code, vectors, (pixels, count) = call.code, block // target.lanes, call.own_part()
    side, channels, weights, source_step, target_step = call.fields("side source_bytes weights source_step target_step")
    corner = call["source"] - (side >> 1) * (call.pitch + 1) * channels
    down, span = call["target_down"] * call.pitch, side * channels
    results, scales, biases = call.fields("target scales biases")
    zeros = [code.constant(vector(INT, target.lanes))] * (LINES * vectors)

    def gathered(starts: list[Value]) -> list[Value]:
        """Each pixel's inputs as one line of 16-bit numbers, which serves every block."""
        lines = [call.scratch + line_bytes(span * side) * n for n in range(LINES)]
        with code.loop(side) as rows, code.loop(span, 2 * target.lanes) as part:
            read, written = rows.index * call.pitch * channels + part.index, (rows.index * span + part.index) * 2
            for start, line in zip(starts, lines, strict=True):
                (line + written).store(widened(target, start + read))
        return lines

    def sums_in_place(starts: list[Value], filters: Value) -> list[Value]:
        with code.loop(side, 1, [filters, *zeros]) as rows:
            lines = [start + rows.index * call.pitch * channels for start in starts]
            rows.carried = accumulate(target, lines, span, rows.carried, 1)
        return rows.carried

    with code.when(count.test(">", 0)), code.loop(count, LINES) as group:

        def index(n: int) -> Value:
            """A last, short group repeats its last pixel."""
            return call.listed(pixels, (group.index + n).at_most(count - 1))

        starts = [corner + index(n) * source_step for n in range(LINES)]
        lines = gathered(starts) if target.term_bytes == 2 else []
        with code.loop(call["outputs"], block, [weights]) as blocks:
            first, (filters,) = blocks.index, blocks.carried
            after, *sums = (
                accumulate(target, lines, span * side * 2, [filters, *zeros], 2)
                if lines
                else sums_in_place(starts, filters)
            )

            def finish(add: Add) -> None:
                scale, bias = ((address + first * 4).load(vector(FLOAT, block)) for address in (scales, biases))
                for n in range(LINES):
                    # Read again, since holding the indices through the loop above would spill its registers.
                    place = index(n) * target_step + down + first
                    values = joined(sums[n * vectors : (n + 1) * vectors]).convert("sitofp", FLOAT) * scale + bias
                    values = add(values, place)
                    (results + place).store(values.shuffle(values, range(FOLDED)) if head else to_bytes(values))

            if head:
                finish(lambda values, _: values)
            else:
                with_and_without_addend(call, finish)
            blocks.carried = [after]


def convolve_tiles(target: Target, form: Form, block: int, call: Call) -> None:
    """All outputs of a 3 x 3 layer by Winograd's method, at the tiles near the brain, `block` of them at a time.

    A tile may overhang its map. What it reads there reaches only what it writes there, outside the map.
    """
    code, (tiles, count), side = call.code, call.own_part(), form.side
    source, channels, outputs, results, weights = call.fields("source source_bytes outputs target weights")
    constants = call.fields("scales biases")
    sums_step, columns_at, inputs_at, _ = tile_scratch(target.chunk, side, block, channels)
    sums, columns, inputs = call.scratch, call.scratch + columns_at, call.scratch + inputs_at
    line, row_bytes, shorts = line_bytes(channels), call.pitch * channels, vector(SHORT, 2 * target.lanes)
    column_step, position_step = line_bytes(channels * side), line * (target.chunk + 1)

    def transform_inputs(tile: Value, stored: Value) -> None:
        corner = source + (call.listed(tiles, tile) * form.stride - call.pitch - 1) * channels
        with code.loop(channels * side, shorts.count) as part:
            read = [widened(target, corner + part.index + row_bytes * y) for y in range(side)]
            for y, values in enumerate(form.inputs(read)):
                (columns + part.index * 2 + column_step * y).store(values)
        with code.loop(code.constant(LONG, side)) as rows, code.loop(channels * 2, 2 * shorts.count) as part:
            row, first = columns + rows.index * column_step + part.index, stored + rows.index * position_step * side
            for x, values in enumerate(form.inputs([(row + channels * (2 * x)).load(shorts) for x in range(side)])):
                (first + part.index + position_step * x).store(values)

    def multiply(filters: Value, position: Value, tile: Value, together: int) -> None:
        offsets, stored = range(0, 4 * block, 4 * target.lanes), sums + position * block * 4 + tile * sums_step
        lines = [inputs + position * position_step + (tile + n) * line for n in range(together)]
        zeros = [code.constant(vector(INT, target.lanes))] * (together * len(offsets))
        totals = iter(accumulate(target, lines, channels * 2, [filters, *zeros], 2)[1:])
        for n in range(together):
            for offset in offsets:
                (stored + (n * sums_step + offset)).store(next(totals))

    def transform_sums(tile: Value, stored: Value, first: Value, add: Add) -> None:
        kind, row_step = vector(INT, OUTPUT_LANES), side * block * 4
        with code.loop(code.constant(LONG, row_step), 4 * target.lanes) as part:
            column = [stored + part.index + row_step * y for y in range(side)]
            made = form.outputs([address.load(vector(INT, target.lanes)) for address in column])
            for address, values in zip(column, made, strict=False):
                address.store(values)
        corner = call.listed(tiles, tile) * outputs + first
        with code.loop(code.constant(LONG, block), OUTPUT_LANES) as part, code.loop(code.constant(LONG, TILE)) as rows:
            scale, bias = ((at + (first + part.index) * 4).load(vector(FLOAT, OUTPUT_LANES)) for at in constants)
            row = stored + rows.index * row_step + part.index * 4
            for x, values in enumerate(form.outputs([(row + x * block * 4).load(kind) for x in range(side)])):
                place = corner + (rows.index * call.pitch + x) * outputs + part.index
                scaled = (values * INVERSE_OF_NINE).convert("sitofp", FLOAT) * scale + bias
                (results + place).store(to_bytes(add(scaled, place)))

    with code.when(count.test(">", 0)), code.loop(count, target.chunk) as chunk:
        size = (count - chunk.index).at_most(target.chunk)
        with code.loop(size) as each:
            transform_inputs(chunk.index + each.index, inputs + each.index * line)
        with code.loop(outputs, block) as blocks:
            with code.loop(code.constant(LONG, side**2)) as positions, code.loop(size, LINES) as group:
                filters = weights + (blocks.index * side**2 + positions.index * block) * channels * 2
                # A last, short group also multiplies what earlier tiles left in the scratch, and nothing reads that.
                with code.builder.if_else((size - group.index).test(">", LINES // 2).raw) as branches:
                    for together, branch in zip((LINES, LINES // 2), branches, strict=True):
                        with branch:
                            multiply(filters, positions.index, group.index, together)

            def finish(add: Add) -> None:
                with code.loop(size) as each:
                    transform_sums(chunk.index + each.index, sums + each.index * sums_step, blocks.index, add)

            with_and_without_addend(call, finish)
