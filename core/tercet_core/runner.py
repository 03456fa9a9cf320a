"""A batch's forward pass: from a CUDA graph if one fits, else launched op by op."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tercet_core.batch import AXES, Batch, Chunk, Layout, Span, Token
from tercet_core.devices import runs_triton, staged, upload
from tercet_core.kernels.attention import Attention, TorchAttention
from tercet_core.kernels.attention_triton import Tiling, TritonAttention
from tercet_core.models.decoder import LanguageModel, Step
from tercet_core.pages import PAGE

# Past the last size a step lasts long enough to hide its launches.
_GRAPH_SIZES = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 512, 64), *range(512, 1025, 128)]


class Runner:
    def __init__(
        self, model: LanguageModel, kv: Tensor, embeddings: Tensor | None, max_rows: int, padded: bool
    ) -> None:
        """`kv` is [pages, *model.page_shape]; `embeddings` is [pages, PAGE, planes, hidden]."""
        self.model = model
        self.kv = kv
        self.device = kv.device
        self.overlaps = padded or kv.is_cuda
        self.beat: Callable[[], None] = lambda: None
        self.chosen = torch.zeros(2, max_rows, dtype=torch.int32, device=self.device)
        """Each row's token and parent, as the last selection left them."""
        self.final_rows = kv.view(len(kv), -1)[:, : model.hidden]
        """A prompt's last hidden row travels at the start of a page of its own."""
        self._caches = list(kv.unbind(2))
        self._embeddings = None if embeddings is None else embeddings.flatten(0, 1)
        self._tiling = Tiling(model.heads, kv.dtype, self.device)
        self._sizes = _GRAPH_SIZES if padded else []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if padded:
            self._inputs = torch.zeros(min(len(kv) * PAGE, 1 << 24) + (1 << 21), dtype=torch.int32, device=self.device)
            self._output = kv.new_empty(self._sizes[-1], model.hidden)

    def forward(self, batch: Batch) -> Tensor:
        """The hidden rows that the batch asks for, valid until the next call."""
        layout, embedded = batch.layout(), batch.embeddings()
        tiles, parts = self._tiling.cut(layout) if runs_triton(self.device) else ([], 0)
        wanted = None if batch.rows == batch.size else upload(batch.outputs(), self.device)
        place = bisect.bisect_left(self._sizes, batch.size)
        if place < len(self._sizes) and embedded is None:
            size = self._sizes[place]
            packed = _pack(layout, tiles, size, self._tiling.capacity(size)[0])
            if len(packed) <= len(self._inputs):
                self._inputs[: len(packed)].copy_(staged(packed, self.device), non_blocking=True)
                if size in self._graphs:
                    self._graphs[size].replay()
                else:
                    self._run_padded(size, layout.spans)
                return self._output[: batch.size] if wanted is None else self._output[wanted]

        counts = [len(some) for some in tiles]
        inputs = upload(_pack(layout, tiles, batch.size, counts), self.device)
        step = self._unpack(inputs, batch.size, counts, parts, layout.spans)
        step.wanted = wanted
        if embedded is not None and self._embeddings is not None:
            step.embedded, slots = upload(embedded, self.device)
            step.embeddings = self._embeddings[slots]
        return self.model.forward(step)

    def warm_up(self) -> None:
        """Compile the kernels, and capture a graph of each size. Only the padding page is written."""
        if not self.kv.is_cuda:
            return
        nothing = np.zeros(0, np.int32)
        for count in (1, 300):
            batch, index = Batch(), np.arange(count)
            batch.add_chunk(Chunk(index * 0, index[None], index, index * 0, nothing, nothing, 1))
            self.model.logits(self.forward(batch))
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        if self._sizes:
            self._inputs.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # the smaller graphs then fit in the memory of the first
                self._run_padded(size, nothing)  # nothing may be compiled or loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._run_padded(size, nothing)
                graph.capture_end()
                self._graphs[size] = graph
        torch.cuda.synchronize()

    def _run_padded(self, size: int, spans: np.ndarray) -> None:
        """What a graph holds: every address and shape depends on `size` alone."""
        step = self._unpack(self._inputs, size, *self._tiling.capacity(size), spans)
        self._output[:size] = self.model.forward(step)

    def _unpack(self, inputs: Tensor, size: int, counts: list[int], parts: int, spans: np.ndarray) -> Step:
        lengths = [size * Token.COLUMNS, *(count * Span.COLUMNS for count in counts)]
        tokens, *tiles, table = inputs.split([*lengths, len(inputs) - sum(lengths)])
        tokens = tokens.view(size, -1)
        ids, parents = self.chosen.index_select(1, tokens[:, Token.SOURCE])
        attention: Attention
        if runs_triton(self.device):
            tiles = [some.view(-1, Span.COLUMNS) for some in tiles]
            attention = TritonAttention(self._tiling, tokens, tiles, table, parents, parts)
        else:
            layout = Layout(tokens.numpy(), spans, table.numpy())
            attention = TorchAttention(layout, parents, self.model.heads, self._caches[0])
        return Step(
            ids=torch.addcmul(tokens[:, Token.ID], ids, tokens[:, Token.PENDING]),
            positions=tokens[:, Token.POSITION : Token.POSITION + AXES].T,
            slots=tokens[:, Token.SLOT],
            attention=attention,
            caches=self._caches,
            beat=self.beat,
        )


def _pack(layout: Layout, tiles: list[np.ndarray], size: int, counts: list[int]) -> np.ndarray:
    """All of a step's integers in one array, for one copy: tokens and tiles, each padded with zeros, then the table."""
    lengths = [size * Token.COLUMNS, *(count * Span.COLUMNS for count in counts)]
    packed, start = np.zeros(sum(lengths) + len(layout.table), np.int32), 0
    for array, length in zip([layout.tokens, *tiles], lengths, strict=False):
        assert array.size <= length
        packed[start : start + array.size] = array.ravel()
        start += length
    packed[sum(lengths) :] = layout.table
    return packed
