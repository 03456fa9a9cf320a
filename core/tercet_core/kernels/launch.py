"""Compiling a Numba kernel, and running it on all of torch's threads."""

import ctypes
import functools
import inspect
import struct
import threading
import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from tercet_common.errors import StartError
from tercet_core.kernels import vectors

# torch's own threads: a second pool would spin beside them. Only its builds with MKL make OpenMP's symbols global.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# A record starts with a cache line of counters, then the number of threads.
_ITEMS_TAKEN, _ROOMS_TAKEN, _COUNTERS = 0, 1, 8
_local = threading.local()


def arguments(integers: str, floats: str = "") -> np.dtype:
    """A kernel's record of arguments, from their names. Arrays are given by address."""
    fields = [(name, np.int64) for name in ("threads", "rooms", "room", *integers.split())]
    return np.dtype([("counters", np.int64, _COUNTERS), *fields, *((name, np.float32) for name in floats.split())])


def address(tensor: torch.Tensor, dtype: torch.dtype) -> int:
    """A kernel takes the device, the type and the layout on trust."""
    assert tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()
    return tensor.data_ptr()


@intrinsic
def _claim(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, code, __, at: code.atomic_rmw("add", at[0], ir.IntType(64)(1), "monotonic")


@vectors.inner
def shares(record: Any, items: int) -> Iterator[tuple[int, int]]:
    """This thread's share of range(items). Each comes with the one to prefetch: its next, or near the end itself."""
    header = vectors.pointer(record, np.int64)
    taken, threads = header + _ITEMS_TAKEN, header[_COUNTERS]
    item = _claim(taken)
    while item < items:
        following = _claim(taken) if item + threads < items else item
        yield item, following if following < items else item
        item = _claim(taken) if following == item else following


@vectors.inner
def own_room(record: Any, call: Any) -> Any:
    """The floats that the call has asked for each thread. A stack would be too small for them."""
    thread = _claim(vectors.pointer(record, np.int64) + _ROOMS_TAKEN)
    return vectors.pointer(call.rooms, np.float32) + thread * call.room


class Kernel:
    all: ClassVar[list["Kernel"]] = []

    def __init__(self, body: Callable[[Any], None], record: np.dtype, *borrowed: object) -> None:
        """Each thread calls `body` with a pointer to one `record`. `borrowed` are its constants from other files."""
        # Numba's cache watches only the body's file, and workers that fill it at once can take each other's entries.
        # So the body is named after all that its machine code depends on, as it is now, just after the import.
        sources = [Path(file).read_bytes() for file in (__file__, inspect.getfile(vectors), inspect.getfile(body))]
        self._body = body
        self._name = f"{body.__name__}_{zlib.crc32(repr((sources, borrowed, vectors.FEATURES)).encode()):x}"
        codes = "".join("qf"[field[1] == "<f4"] for field in record.descr[1:])
        self._pack = struct.Struct(f"{8 * _COUNTERS}x{codes}0q").pack
        self.all.append(self)

    @functools.cached_property
    def compiled(self) -> Any:
        """The first use on a machine takes a few seconds. Later ones find it in Numba's cache."""
        self._body.__qualname__ = self._name
        try:
            return cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(self._body)
        except RuntimeError as error:
            raise StartError(f"Numba failed ({error}). Set NUMBA_CACHE_DIR to a folder that can be written.") from error

    def __call__(self, *values: float, room: int = 0, alone: bool = False) -> None:
        """`room` is for `own_room`. `alone` is for work that is done before another thread would have begun."""
        threads = 1 if alone else torch.get_num_threads()
        if getattr(_local, "floats", -1) < threads * room:
            _local.floats, _local.rooms = threads * room, torch.empty(threads * room, dtype=torch.float32)
        record = array("q", self._pack(threads, _local.rooms.data_ptr(), room, *values))
        _parallel(self.compiled.address, record.buffer_info()[0], threads, 0)


def compile_kernels() -> None:
    """Or the first request's step would stall."""
    for kernel in Kernel.all:
        _ = kernel.compiled
