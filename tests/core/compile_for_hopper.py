"""Compile every kernel for sm_90 as an 8B model would launch it. Needs no GPU. Prints what each one uses."""

import json
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tercet_core import devices
from tercet_core.batch import Batch
from tercet_core.kernels import chain, experts, fp8, linear, pointwise, rotary, sampling, scores
from tercet_core.kernels.attention import Heads, Reach
from tercet_core.kernels.attention_triton import Tiling, TritonAttention
from tercet_core.kernels.gated_norm import gated_norm
from tercet_core.kernels.recurrence import Rule, StatePool, StateShape
from tercet_core.kernels.recurrence_triton import TritonRecurrence

launch = triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    compiled = launch(kernel, *arguments, **options | {"warmup": True})
    cores = any(instruction in compiled.asm["ptx"] for instruction in ("mma.sync", "wgmma"))
    print(json.dumps({"name": compiled.name, "shared": compiled.metadata.shared, "tensor_cores": cores}))


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int
    )
)
devices._INTERPRETED = True  # so that CPU tensors take the Triton path
chain.chained(torch.device("cpu")).update(CHAINED=True, launch_pdl=True)

heads, dtype = Heads(32, 8, 128), torch.bfloat16
batch = Batch()
batch.add_group(np.arange(500), np.zeros((40, 3), int), 0, 0, True)
layout, tiling = batch.layouts(cross=False)[0], Tiling(heads, dtype, torch.device("cpu"))
tiles, parts = tiling.cut(layout)
tokens, table, *tiles = map(torch.from_numpy, (layout.tokens, layout.table, *tiles))
x, cache = torch.zeros(40, 4096, dtype=dtype), torch.zeros(2, 8, 36, 16, 2, 128, dtype=dtype)[:, :, 0]

pointwise.rms_norm(x, x[0], 1e-6)
pointwise.gate(x, gelu=False)
linear.thin_linear(x[:4], x, None, linear.Norm(x[0], 1e-6), gelu=False)
fp8.quantise(x)
linear.thin_linear(x[:4], x.to(fp8.FP8), x[0].float())
turn, norm = rotary.Turn.of(torch.zeros(40, 64)), rotary.HeadNorm(x.new_ones(40, 128), 1e-6)
rotated = rotary.rotate(x.new_zeros(40, 48, 128), 8, turn, norm, rotary.Store(cache, tokens[:, 0]))
TritonAttention(tiling, tokens, tiles, table, table, parts)(rotated, cache, Reach(0.1))
rows = torch.zeros(1, dtype=torch.int64)
values, _ = scores.score(x.new_zeros(1, 151936), rows, 0, 151657)
scores.mask(values, rows, table.new_zeros(1, 4748))
sampling.draw(values, values.new_zeros(1, 3), table.new_zeros(1, 3))
up, down = (experts.Stack(x.new_empty(128, *shape)) for shape in ((1536, 2048), (2048, 768)))  # Qwen3-30B-A3B's
routes = experts.route(x.new_zeros(1024, 128), 8, normalised=True)
experts.mix(x.new_zeros(1024, 2048), routes, up, down)
up, down = (experts.Stack(x.new_empty(128, *shape)) for shape in ((1856, 2688), (2688, 1856)))  # Nemotron 3 Nano's
routes = experts.route(values.new_zeros(1, 128), 6, True, values.new_zeros(128), 2.5)
experts.mix(x.new_zeros(1, 2688), routes, up, down)
for shape in (StateShape(8, 16, 128, 80, 4, False), StateShape(16, 2, 128, 128, 4, True)):  # Nemotron's, Qwen3.5's
    states, each = StatePool(x.new_empty(99, 8, 4, 16, 2, 128), shape, 1), values[0]
    recurrence = TritonRecurrence(states, table, table, tokens[:, 0], table, table)
    rule = Rule(x, None, each, each, None) if shape.delta else Rule(x, x, each, each, each)
    y = recurrence(x.new_zeros(40, shape.groups * shape.channels), x, rule, 0)
gated_norm(y, y, linear.Norm(values.new_ones(32, 128), 1e-6), gate_first=False)
