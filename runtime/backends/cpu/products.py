"""What the convolution kernels share: multiplying a few lines of inputs by a block of weights, and storing results."""

from collections.abc import Callable, Sequence

from ptrt.runtime.backends.cpu.arguments import Call
from ptrt.runtime.backends.cpu.language import BYTE, FLOAT, INT, SHORT, Value, vector
from ptrt.runtime.backends.cpu.layout import CACHE_LINE, DEPTH, PAIRED_DOT, Target

WEIGHTS_AHEAD = 4096

Add = Callable[[Value, Value], Value]
"""Is given some values and their offset in the map, and adds the addend's there."""


def _dot(instruction: str | None, total: Value, inputs: Value, weights: Value) -> Value:
    """Add to each lane the products of its inputs with its weights. Only inputs of one byte have no sign."""
    if instruction == PAIRED_DOT:
        return total + total.code.intrinsic(PAIRED_DOT, inputs, weights, result=total.type)
    if instruction:
        # LLVM 20 declares these operands as words, and later releases upgrade that.
        return total.code.intrinsic(instruction, total, *(part.reinterpret(total.type) for part in (inputs, weights)))
    terms = inputs.type.count // total.type.count
    products = inputs.convert("zext" if terms == DEPTH else "sext", INT) * weights.convert("sext", INT)
    for term in range(terms):
        total += products.shuffle(products, range(term, inputs.type.count, terms))
    return total


def accumulate(
    target: Target, lines: Sequence[Value], span: Value, carried: Sequence[Value], term_bytes: int
) -> list[Value]:
    """Multiply `span` bytes of each line by the weights. `carried` is their address, then each line's sums."""
    size, vectors = DEPTH * target.lanes, (len(carried) - 1) // len(lines)
    terms = vector(SHORT if term_bytes == 2 else BYTE, size // term_bytes)
    instruction = target.short_dot if term_bytes == 2 else target.byte_dot
    with span.code.loop(span, DEPTH * term_bytes, carried) as loop:
        at, *sums = loop.carried
        if term_bytes == 2:  # Winograd's weights outgrow the nearer caches, and the next lines follow these
            for offset in range(0, 2 * vectors * size, CACHE_LINE):
                (at + (WEIGHTS_AHEAD + offset)).prefetch()
            (lines[-1] + span + loop.index * 8).prefetch()
        for turn in range(term_bytes):
            weights = [(at + (turn * vectors + n) * size).load(terms) for n in range(vectors)]
            for row, line in enumerate(lines):
                inputs = (line + loop.index + turn * DEPTH).load(INT).spread(target.lanes).reinterpret(terms)
                for n in range(row * vectors, (row + 1) * vectors):
                    sums[n] = _dot(instruction, sums[n], inputs, weights[n % vectors])
        loop.carried = [at + term_bytes * vectors * size, *sums]
    return loop.carried


def widened(target: Target, address: Value) -> Value:
    """A register of 16-bit numbers, from bytes."""
    return address.load(vector(BYTE, 2 * target.lanes)).convert("zext", SHORT)


def with_and_without_addend(call: Call, finish: Callable[[Add], None]) -> None:
    """Write `finish` twice."""
    other, scale = call.fields("other a")

    def with_addend(values: Value, offset: Value) -> Value:
        addend = (other + offset).load(vector(BYTE, values.type.count))
        return values + addend.convert("zext", INT).convert("sitofp", FLOAT) * scale

    with call.code.builder.if_else(other.test("!=", 0).raw) as (adding, plain):
        with adding:
            finish(with_addend)
        with plain:
            finish(lambda values, _: values)
