"""Enough of a language over llvmlite's builder to write kernels with Python's operators. Addresses are integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

BYTE, SHORT, INT, LONG, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _element(kind: ir.Type) -> ir.Type:
    return getattr(kind, "element", kind)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        instruction = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, instruction(self.raw, self.like(other).raw))

    return apply


class Value:
    """A number or a vector. In arithmetic, a scalar on the right is spread over a vector on the left."""

    def __init__(self, code: "Function", raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.is_float = _element(self.type) == FLOAT

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __rshift__ = (_operator(name) for name in ("and_", "or_", "ashr"))

    def like(self, other: Any) -> "Value":
        if not isinstance(other, Value):
            other = self.code.constant(_element(self.type), other)
        return other if other.type == self.type else other.spread(self.type.count)

    def test(self, relation: str, other: Any) -> "Value":
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(relation, self.raw, self.like(other).raw))

    def choose(self, if_true: "Value", if_false: "Value") -> "Value":
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, if_false.raw))

    def at_least(self, low: Any) -> "Value":
        low = self.like(low)
        return self.test(">", low).choose(self, low)

    def at_most(self, high: Any) -> "Value":
        high = self.like(high)
        return self.test("<", high).choose(self, high)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Apply one of LLVM's casts, such as `zext` or `sitofp`, to each lane."""
        kind = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, kind))

    def reinterpret(self, kind: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        order = ir.Constant(vector(INT, len(lanes)), list(lanes) if any(lanes) else None)
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, order))

    def spread(self, lanes: int) -> "Value":
        single = self.reinterpret(vector(self.type, 1))
        return single.shuffle(single, [0] * lanes)

    def load(self, kind: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.load(self._pointer(), typ=kind, align=1))

    def store(self, value: "Value") -> None:
        self.code.builder.store(value.raw, self._pointer(), align=1)

    def prefetch(self) -> None:
        """Any address will do."""
        to_read_and_keep_as_data = (self.code.constant(INT, flag) for flag in (0, 3, 1))
        pointer = Value(self.code, self._pointer())
        self.code.intrinsic("llvm.prefetch.p0", pointer, *to_read_and_keep_as_data, result=ir.VoidType())

    def load_shared(self) -> "Value":
        """This and the next two work on a 64-bit counter that threads share."""
        return Value(self.code, self.code.builder.load_atomic(self._pointer(), "acquire", 8, typ=LONG))

    def add_shared(self, amount: int) -> None:
        self.code.builder.atomic_rmw("add", self._pointer(), self.like(amount).raw, "acq_rel")

    def swap_shared(self, expected: "Value", new: "Value") -> "Value":
        """Whether it held `expected`, and so now holds `new`."""
        outcome = self.code.builder.cmpxchg(self._pointer(), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(self.code, self.code.builder.extract_value(outcome, 1))

    def _pointer(self) -> ir.Value:
        return self.code.builder.inttoptr(self.raw, ir.PointerType())


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    if len(parts) == 1:
        return parts[0]
    left, right = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return left.shuffle(right, range(2 * left.type.count))


class Loop:
    """`carried` holds the values that live across turns. Assign it in the body, and read it after the loop."""

    def __init__(self, index: Value, carried: list[Value]) -> None:
        self.index, self.carried = index, carried


class Function:
    """A function of 64-bit integers that returns nothing."""

    def __init__(self, module: ir.Module, name: str, arguments: int) -> None:
        self.raw = ir.Function(module, ir.FunctionType(ir.VoidType(), [LONG] * arguments), name)
        self.raw.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.raw.args]

    def __enter__(self) -> "Function":
        return self

    def __exit__(self, *_: object) -> None:
        self.builder.ret_void()

    def constant(self, kind: ir.Type, value: float | None = None) -> Value:
        """Zero, by default."""
        return Value(self, ir.Constant(kind, value))

    def call(self, function: "Function", *arguments: Value) -> None:
        self.builder.call(function.raw, [argument.raw for argument in arguments])

    def intrinsic(self, name: str, *arguments: Value, result: ir.Type | None = None) -> Value:
        """One of LLVM's own functions. By default, its result has the type of its first argument."""
        module, kinds = self.raw.module, [argument.type for argument in arguments]
        declared = module.globals.get(name) or ir.Function(module, ir.FunctionType(result or kinds[0], kinds), name)
        return Value(self, self.builder.call(declared, [argument.raw for argument in arguments]))

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    @contextmanager
    def until(self, read: Callable[[], Value], is_done: Callable[[Value], Value]) -> Iterator[Value]:
        """Run the body on each new reading that does not end the loop."""
        start, body, after = (self.raw.append_basic_block() for _ in range(3))
        self.builder.branch(start)
        self.builder.position_at_end(start)
        self.builder.cbranch(is_done(reading := read()).raw, after, body)
        self.builder.position_at_end(body)
        yield reading
        self.builder.branch(start)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, stop: Value, step: int = 1, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        """From 0 to below `stop`. The body runs at least once."""
        builder, before, body = self.builder, self.builder.block, self.raw.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        starts = [self.constant(LONG), *carried]
        joins = [builder.phi(start.type) for start in starts]
        loop = Loop(Value(self, joins[0]), [Value(self, join) for join in joins[1:]])
        yield loop
        following = loop.index + step
        for join, start, end in zip(joins, starts, [following, *loop.carried], strict=True):
            join.add_incoming(start.raw, before)
            join.add_incoming(end.raw, builder.block)
        after = self.raw.append_basic_block()
        builder.cbranch(following.test("<", stop).raw, body, after)
        builder.position_at_end(after)
