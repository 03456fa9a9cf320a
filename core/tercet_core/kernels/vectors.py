"""What a CPU kernel in Numba lacks beside one in Triton: pointers, and vectors that stay in registers.

A pointer has [] and + with an integer. Vectors have +, -, * and /. A matrix is a pointer and the stride of its rows.
"""

import math
import operator
import platform
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
"""Of the CPU that Numba compiles for."""
HAS_HALVES = "+f16c" in FEATURES or platform.machine() == "aarch64"
"""Whether an instruction widens half floats. Without one LLVM calls a routine that Numba does not link."""
NARROW, SUMS = (16, 8) if "+avx512f" in FEATURES else (8, 6)
"""The lanes of one register, and how many WIDE vectors of sums fit the registers."""
WIDE = 2 * NARROW
LOG2_E = np.float32(math.log2(math.e))
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FUSED = ("contract",)
_TERMS = [math.log(2) ** power / math.factorial(power) for power in reversed(range(8))]  # Taylor's, from -1/2 to 1/2

inner = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For a function that only kernels call."""


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """An integer or another pointer, as a pointer to a NumPy type."""
    kind = types.CPointer(element.instance_type)

    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        cast = code.inttoptr if isinstance(address, types.Integer) else code.bitcast
        return cast(given[0], context.get_value_type(kind))

    return kind(address, element), emit


def _on_the_stack(cleared: bool) -> Any:
    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        floats = code.alloca(_FLOAT, given[0])
        floats.align = 64
        if cleared:
            cgutils.memset(code, floats, code.mul(given[0], given[0].type(4)), 0)
        return floats

    return intrinsic(lambda _, count: (types.CPointer(types.float32)(types.intp), emit))


scratch, zeros = _on_the_stack(cleared=False), _on_the_stack(cleared=True)
"""Room for so many floats, until the calling function returns."""


def _prefetch(code: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
    code.call(function, [code.inttoptr(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])  # data, to read


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.none(types.int64), lambda _, code, __, given: _prefetch(code, given[0])


type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(lambda _, code, __, pair: code.gep(pair[0], [pair[1]]))


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.count))


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, Lanes) and a == b else None)
    lower_builtin(symbol, Lanes, Lanes)(lambda _, code, __, pair: getattr(code, instruction)(*pair, flags=_FUSED))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _vector_at(code: Any, floats: Any, count: int) -> Any:
    return code.bitcast(floats, ir.VectorType(_FLOAT, count).as_pointer())


@intrinsic(prefer_literal=True)
def load(_: Any, floats: Any, count: Any) -> Any:
    lanes = Lanes(count.literal_value)
    return lanes(floats, count), lambda _, code, __, given: code.load(_vector_at(code, given[0], lanes.count), align=4)


@intrinsic
def store(_: Any, floats: Any, vector: Any) -> Any:
    def emit(context: Any, code: Any, _: Any, given: Any) -> None:
        code.store(given[1], _vector_at(code, given[0], vector.count), align=4)

    return types.none(floats, vector), emit


def _pick(code: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Those of `b` are numbered after those of `a`."""
    return code.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _spread(code: Any, one: Any, count: int) -> Any:
    vector = code.insert_element(ir.VectorType(_FLOAT, 1)(ir.Undefined), one, _INT(0))
    return _pick(code, vector, vector, [0] * count)


@intrinsic(prefer_literal=True)
def spread(_: Any, number: Any, count: Any) -> Any:
    lanes = Lanes(count.literal_value)
    return lanes(types.float32, count), lambda _, code, __, given: _spread(code, given[0], lanes.count)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        (x,) = given
        while half := x.type.count // 2:
            x = combine(code, _pick(code, x, x, range(half)), _pick(code, x, x, range(half, 2 * half)))
        return code.extract_element(x, _INT(0))

    return intrinsic(lambda _, vector: (types.float32(vector), emit))


def _larger(code: Any, a: Any, b: Any) -> Any:
    return code.select(code.fcmp_ordered(">", a, b), a, b)


total, largest, first_lane = _reduction(ir.IRBuilder.fadd), _reduction(_larger), _reduction(lambda _, a, __: a)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda _, code, __, pair: _larger(code, *pair)


@intrinsic
def above(_: Any, vector: Any, floor: Any) -> Any:
    """Minus infinity takes the place of what does not exceed the floor, NaN included."""

    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        exceeds = code.fcmp_ordered(">", given[0], _spread(code, given[1], vector.count))
        return code.select(exceeds, given[0], given[0].type(-math.inf))

    return vector(vector, types.float32), emit


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """Of numbers up to 100, to float32's precision. Under -100 it is 0, so that no product with it is slow to round."""

    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        (x,), floats, ints = given, ir.VectorType(_FLOAT, vector.count), ir.VectorType(_INT, vector.count)
        shift = floats(1.5 * 2**23)  # adding it leaves the nearest whole number in the lowest bits
        whole = code.fadd(x, shift)
        rest, series = code.fsub(x, code.fsub(whole, shift)), floats(_TERMS[0])
        for term in _TERMS[1:]:
            series = code.fadd(code.fmul(series, rest, flags=_FUSED), floats(term), flags=_FUSED)
        scale = code.bitcast(code.shl(code.add(code.bitcast(whole, ints), ints(127)), ints(23)), floats)
        return code.select(code.fcmp_ordered("<", x, floats(-100.0)), floats(0.0), code.fmul(series, scale))

    return vector(vector), emit


def _row(code: Any, matrix: Any, row: int) -> Any:
    floats, stride = matrix
    return code.gep(floats, [code.mul(stride, stride.type(row))])


@intrinsic(prefer_literal=True)
def transpose(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Write the columns of `count` rows, a power of two, one after another. The rows of both are NARROW vectors."""
    half, woven = count.literal_value // 2, [lane // 2 + lane % 2 * NARROW for lane in range(WIDE)]

    def emit(context: Any, code: Any, _: Any, given: Any) -> None:
        targets, sources = (
            [_vector_at(code, _row(code, cgutils.unpack_tuple(code, matrix), i), NARROW) for i in range(2 * half)]
            for matrix in given[:2]
        )
        rows = [code.load(at, align=4) for at in sources]
        for _ in range(half.bit_length()):  # each round moves one bit of the row's number into the lane's
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [_pick(code, a, b, lanes) for a, b in pairs for lanes in (woven[:NARROW], woven[NARROW:])]
        for row, at in zip(rows, targets, strict=True):
            code.store(row, at, align=4)

    return types.none(target, source, count), emit


@intrinsic
def accumulate(_: Any, count: Any, out: Any, fades: Any, a: Any, b: Any, length: Any, ahead: Any) -> Any:
    """out[i] = out[i] * fades[i] + the sum over j < length of a[i][j] * b[j], for each i < count.

    The rows of `out` and `b` are WIDE vectors; `b` may hold half floats, as 16-bit integers. `a` also has the stride of
    its columns. With None for `fades`, `out` starts from 0. `count`, at most SUMS, is rounded up to 1, half of SUMS or
    SUMS. `ahead` is None, or an address and a stride in bytes: each j prefetches one line.
    """
    floats = ir.VectorType(_FLOAT, WIDE)
    stored = floats if b[0].dtype == types.float32 else ir.VectorType(ir.HalfType(), WIDE)

    def emit_rows(code: Any, rows: int, given: Any) -> None:
        _, out, factors, a, b, length, lines = given
        out, (*a, along), (b, down) = (cgutils.unpack_tuple(code, matrix) for matrix in (out, a, b))
        outs = [_vector_at(code, _row(code, out, i), WIDE) for i in range(rows)]
        sums, starts = [], [_row(code, a, i) for i in range(rows)]
        for i, at in enumerate(outs):
            start = floats(0.0)
            if fades != types.none:
                start = code.fmul(code.load(at, align=4), _spread(code, code.load(code.gep(factors, [_INT(i)])), WIDE))
            sums.append(cgutils.alloca_once_value(code, start))
        with cgutils.for_range(code, length) as loop:
            if ahead != types.none:
                first, stride = cgutils.unpack_tuple(code, lines)
                _prefetch(code, code.add(first, code.mul(loop.index, stride)))
            vector = code.bitcast(code.gep(b, [code.mul(loop.index, down)]), stored.as_pointer())
            x = code.fpext(code.load(vector, align=2), floats)
            for start, sum_ in zip(starts, sums, strict=True):
                number = code.load(code.gep(start, [code.mul(loop.index, along)]))
                term = code.fmul(x, _spread(code, number, WIDE), flags=_FUSED)
                code.store(code.fadd(code.load(sum_), term, flags=_FUSED), sum_)
        for at, sum_ in zip(outs, sums, strict=True):
            code.store(code.load(sum_), at, align=4)

    def emit(context: Any, code: Any, _: Any, given: Any) -> None:
        for below, rows in pairwise((0, 1, SUMS // 2, SUMS)):
            more = code.icmp_signed(">", given[0], given[0].type(below))
            with code.if_then(code.and_(more, code.icmp_signed("<=", given[0], given[0].type(rows)))):
                emit_rows(code, rows, given)

    return types.none(types.intp, out, fades, a, b, types.intp, ahead), emit


@inner
def copy(target: Any, source: Any, count: int) -> None:
    for place in range(0, count - NARROW + 1, NARROW):
        store(target + place, load(source + place, NARROW))
    for place in range(count - count % NARROW, count):
        target[place] = source[place]


@inner
def rms_norm(floats: Any, weights: Any, count: int, eps: float) -> None:
    """In place."""
    squares = spread(0, WIDE)
    for place in range(0, count - WIDE + 1, WIDE):
        squares = squares + load(floats + place, WIDE) * load(floats + place, WIDE)
    square = total(squares)
    for place in range(count - count % WIDE, count):
        square += floats[place] * floats[place]
    scale = np.float32(1 / np.sqrt(square / count + eps))
    for place in range(count):
        floats[place] *= scale * weights[place]
