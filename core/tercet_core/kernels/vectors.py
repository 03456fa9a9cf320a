"""What a CPU kernel in Numba lacks beside one in Triton: pointers, vectors that stay in registers, and a launch.

A pointer has [] and + with an integer. Vectors have +, - and *.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

SUMS = 8
"""How many vectors `accumulate` works on."""
NARROW, WIDE = (16, 32) if binding.get_host_cpu_features().get("avx512f") else (8, 8)
"""The lanes of one register, and the most at which SUMS vectors still fit the registers."""
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FUSED = ("contract",)

# torch's own threads: a second pool would spin beside them. Only its builds with MKL make OpenMP's symbols global.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def launch(kernel: Any, arguments: np.ndarray) -> None:
    """Call a `cfunc` of one pointer on each of torch's threads. They share out the work through `take_turn`."""
    _parallel(kernel.address, arguments.ctypes.data, torch.get_num_threads(), 0)


@intrinsic
def take_turn(_: Any, counter: Any) -> Any:
    """Return the integer behind the pointer and raise it by one, atomically."""
    return types.int64(counter), lambda _, code, __, at: code.atomic_rmw("add", at[0], ir.IntType(64)(1), "monotonic")


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """An integer or another pointer, as a pointer to a NumPy type."""
    kind = types.CPointer(element.instance_type)

    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        cast = code.inttoptr if isinstance(address, types.Integer) else code.bitcast
        return cast(given[0], context.get_value_type(kind))

    return kind(address, element), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, code: Any, _: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
        code.call(function, [code.inttoptr(given[0], cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])  # data, to read

    return types.none(types.int64), emit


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


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda _, code, __, pair: code.select(code.fcmp_ordered(">", *pair), *pair)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """Of numbers up to 0, to float32's precision. Under -100 it is 0, so that no product with it is slow to round."""

    def emit(context: Any, code: Any, _: Any, given: Any) -> Any:
        (x,), floats, ints = given, ir.VectorType(_FLOAT, vector.count), ir.VectorType(_INT, vector.count)
        shift = floats(1.5 * 2**23)  # adding it leaves the nearest whole number in the lowest bits
        whole = code.fadd(x, shift)
        rest, series = code.fsub(x, code.fsub(whole, shift)), floats(0.0)
        for power in reversed(range(8)):  # Taylor's, from -1/2 to 1/2
            term = floats(math.log(2) ** power / math.factorial(power))
            series = code.fadd(code.fmul(series, rest, flags=_FUSED), term, flags=_FUSED)
        scale = code.bitcast(code.shl(code.add(code.bitcast(whole, ints), ints(127)), ints(23)), floats)
        return code.select(code.fcmp_ordered("<", x, floats(-100.0)), floats(0.0), code.fmul(series, scale))

    return vector(vector), emit


@intrinsic(prefer_literal=True)
def accumulate(_: Any, out: Any, fade: Any, a: Any, across: Any, along: Any, b: Any, length: Any, count: Any) -> Any:
    """out[i] = out[i] * fade + the sum over j < length of a[i * across + j * along] * b[j], for each i < SUMS.

    `out` and `b` hold vectors of `count` lanes, and `a` floats. If `fade` is None, `out` starts from 0.
    """
    lanes = count.literal_value

    def emit(context: Any, code: Any, _: Any, given: Any) -> None:
        out, fading, a, across, along, b, length, _ = given
        outs = [_vector_at(code, code.gep(out, [_INT(i * lanes)]), lanes) for i in range(SUMS)]
        zeros = ir.VectorType(_FLOAT, lanes)(0.0)
        starts = [zeros if fade == types.none else code.fmul(code.load(at, align=4), fading) for at in outs]
        sums = [cgutils.alloca_once_value(code, start) for start in starts]
        with cgutils.for_range(code, length) as loop:
            x = code.load(_vector_at(code, code.gep(b, [code.mul(loop.index, length.type(lanes))]), lanes), align=4)
            for i, total in enumerate(sums):
                at = code.gep(a, [code.add(code.mul(across, length.type(i)), code.mul(loop.index, along))])
                one = code.load(_vector_at(code, at, 1), align=4)
                term = code.fmul(x, code.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(0)), flags=_FUSED)
                code.store(code.fadd(code.load(total), term, flags=_FUSED), total)
        for at, total in zip(outs, sums, strict=True):
            code.store(code.load(total), at, align=4)

    return types.none(out, fade, a, types.intp, types.intp, b, types.intp, count), emit
