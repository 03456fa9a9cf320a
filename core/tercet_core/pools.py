"""Sizing and allocating the pools of KV and embedding pages. Each has one more page, for what padding writes."""

import ctypes
import math
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_core.kernels.fp8 import FP8
from tercet_core.models.decoder import LanguageModel
from tercet_core.models.family import Family, TowerFamily
from tercet_core.models.weights import Weights
from tercet_core.pages import PAGE, pages_for

_MOST_EMBEDDINGS = 32768
_LEAST_PAGES, _MOST_PAGES = 16, 1 << 20
_CPU_BYTES = 2 << 30
_GPU_RESERVE = 2 << 30  # the CUDA context, graphs, library workspaces and a tower's activations
_MAPPED_A_TURN = 2 << 20
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def embedding_pool(family: TowerFamily, weights: Weights, context: int) -> Tensor:
    pages = pages_for(min(16 * context, _MOST_EMBEDDINGS))
    shape = (pages + 1, PAGE, family.planes, family.text.hidden_size)
    return torch.empty(shape, dtype=weights.dtype, device=weights.device)


def step_bytes(family: Family, weights: Weights, tokens: int, rows: int) -> int:
    """A generous guess at what the largest step needs beside weights and pools, the allocator's slack included."""
    hidden = family.text.hidden_size
    a_token = 2 * (3 * getattr(family.text, "intermediate_size", 4 * hidden) + 10 * hidden) * weights.dtype.itemsize
    a_row = 16 * family.text.vocab_size
    return (tokens + rows) * a_token + rows * a_row + _GPU_RESERVE * (weights.device.type == "cuda")


def kv_pool(settings: Settings, model: LanguageModel, weights: Weights, context: int, room: int) -> Tensor:
    dtype = FP8 if settings.kv_cache_dtype == "fp8" else weights.dtype
    page_bytes = math.prod(model.page_shape) * dtype.itemsize
    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    elif (pages := min(room // page_bytes, _MOST_PAGES)) < _LEAST_PAGES:
        lacking = (_LEAST_PAGES * page_bytes - room) >> 20
        raise StartError(
            f"The model leaves no room for a KV pool on {weights.device}: it needs {lacking} MiB more. "
            "Use fewer workers on this device, a smaller model, --dtype bfloat16 or --quantization fp8."
        )
    elif weights.device.type == "cpu":  # the cache would in time fill any pool, and this memory is the whole host's
        pages = min(pages, max(_CPU_BYTES // page_bytes, 4 * pages_for(context)))
    torch.cuda.empty_cache()
    pool = torch.empty(pages + 1, *model.page_shape, dtype=dtype, device=weights.device)
    pool[0] = 0
    return pool


def map_ahead(pool: Tensor) -> Iterator[bool]:
    """Host memory is slow at its first touch. Each turn maps a little more of the pages that go out first, and changes
    nothing in them. Before Linux 5.14 it yields False, and a request pays for the pages that it touches first."""
    if not pool.is_cpu:
        return
    end = pool.data_ptr() + min(pool.nbytes, _CPU_BYTES)
    for start in range(pool.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, end, _MAPPED_A_TURN):
        yield _madvise(start, min(_MAPPED_A_TURN, end - start), _MADV_POPULATE_WRITE) == 0
