"""A batch's forward pass: from a CUDA graph if one fits, else launched op by op."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet_core.batch import AXES, Batch, Layout, Run, Span, Token
from tercet_core.devices import runs_triton, staged, upload
from tercet_core.kernels import attention_cpu
from tercet_core.kernels.attention import Attention
from tercet_core.kernels.attention_triton import Tiling, TritonAttention
from tercet_core.kernels.launch import compile_kernels
from tercet_core.kernels.recurrence import Recurrence, StatePool
from tercet_core.kernels.recurrence_cpu import CpuRecurrence
from tercet_core.kernels.recurrence_triton import TritonRecurrence
from tercet_core.models.decoder import LanguageModel, Step
from tercet_core.pages import PAGE

# Past the last size a step lasts long enough to hide its launches.
_GRAPH_SIZES = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 512, 64), *range(512, 1025, 128)]
_WARM_UP_ROWS = (1, 20, 300)


class _Room(NamedTuple):
    """The sizes of one layout on the device."""

    tokens: int
    tiles: list[int]
    parts: int
    recurrent: bool

    @property
    def lengths(self) -> list[int]:
        """Of the tokens, the runs, where each kind of run ends, and the tiles. Each keeps the next aligned."""
        runs = [self.tokens * Run.COLUMNS, 4] if self.recurrent else [0, 0]
        return [self.tokens * Token.COLUMNS, *runs, *(count * Span.COLUMNS for count in self.tiles)]


class Packed(NamedTuple):
    """A step as the host has planned it. With `Runner.chosen`, it is all that any rank needs to run the step."""

    integers: np.ndarray
    rooms: list[_Room]
    spans: list[np.ndarray]
    tokens: int
    padded: bool
    wanted: np.ndarray | None
    embedded: np.ndarray | None


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        kv: Tensor,
        embeddings: Tensor | None,
        *,
        dtype: torch.dtype,
        max_rows: int,
        padded: bool,
    ) -> None:
        """`kv` is [pages, *model.page_shape]; `embeddings` is [pages, PAGE, planes, hidden].

        `dtype` is the model's, which that of `kv` need not be. A `padded` step has the fixed shapes of a graph.
        """
        self.model = model
        self.kv = kv
        self.device = kv.device
        self.overlaps = padded or kv.is_cuda
        self.beat: Callable[[], None] = lambda: None
        self.chosen = torch.zeros(2, max_rows, dtype=torch.int32, device=self.device)
        """Each row's token and parent, as the last selection left them."""
        self.final_rows = kv.view(len(kv), -1).view(dtype)[:, : model.hidden]
        """A prompt's last hidden row travels at the start of a page of its own."""
        self._states = StatePool(kv, model.state, model.state_depth) if model.state else None
        self.state_pages = self._states.pages if self._states else 0
        """How many pages a row's recurrent state takes."""
        self._caches = list(kv.unbind(2))
        self._embeddings = None if embeddings is None else embeddings.flatten(0, 1)
        self._tiling = Tiling(model.heads, dtype, self.device)
        self._sizes = _GRAPH_SIZES if padded else []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if padded:
            self._inputs = torch.zeros(min(len(kv) * PAGE, 1 << 24) + (1 << 21), dtype=torch.int32, device=self.device)
            self._output = kv.new_empty(self._sizes[-1], model.hidden, dtype=dtype)

    def forward(self, batch: Batch) -> Tensor:
        """The hidden rows that the batch asks for, valid until the next call."""
        return self.run(self._pack(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def _pack(self, batch: Batch) -> Packed:
        layouts, embedded = batch.layouts(self.model.cross_attends), batch.embeddings()
        cuts = [self._tiling.cut(layout) if runs_triton(self.device) else ([], 0) for layout in layouts]
        tiles, spans = [some for some, _ in cuts], [layout.spans for layout in layouts]
        wanted = None if batch.decoding == batch.size else batch.outputs()
        place = bisect.bisect_left(self._sizes, batch.size)
        if place < len(self._sizes) and embedded is None:
            rooms = self._padded_rooms(self._sizes[place])
            if len(integers := _integers(layouts, tiles, rooms)) <= len(self._inputs):
                return Packed(integers, rooms, spans, batch.size, True, wanted, None)
        rooms = [_Room(batch.size, [len(shaped) for shaped in some], parts, bool(self._states)) for some, parts in cuts]
        return Packed(_integers(layouts, tiles, rooms), rooms, spans, batch.size, False, wanted, embedded)

    def run(self, packed: Packed) -> Tensor:
        wanted = None if packed.wanted is None else upload(packed.wanted, self.device)
        if packed.padded:
            self._inputs[: len(packed.integers)].copy_(staged(packed.integers, self.device), non_blocking=True)
            if (size := packed.rooms[0].tokens) in self._graphs:
                self._graphs[size].replay()
            else:
                self._run_padded(size, packed.spans)
            return self._output[: packed.tokens] if wanted is None else self._output[wanted]
        step = self._unpack(upload(packed.integers, self.device), packed.rooms, packed.spans)
        step.wanted = wanted
        if packed.embedded is not None:
            step.embedded, slots = upload(packed.embedded, self.device)
            step.embeddings = self._embeddings_at(slots)
        return self.model.forward(step)

    def _embeddings_at(self, slots: Tensor) -> Tensor:
        assert self._embeddings is not None
        return self._embeddings[slots]

    def warm_up(self) -> None:
        """Compile the kernels, and capture a graph of each size. Only the padding page is written."""
        if not self.kv.is_cuda:
            compile_kernels()
            return
        for rows in _WARM_UP_ROWS:
            batch = Batch()
            batch.add_group(np.zeros(1, np.int32), np.zeros((rows, 1), np.int32), 0, [0] * rows, forks=False)
            self.model.logits(self.forward(batch))
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        if self._sizes:
            self._inputs.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # the smaller graphs then fit in the memory of the first
                self._run_padded(size)  # nothing may be compiled or loaded during a capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._run_padded(size)
                graph.capture_end()
                self._graphs[size] = graph
        torch.cuda.synchronize()

    def _padded_rooms(self, size: int) -> list[_Room]:
        tiles, parts = self._tiling.capacity(size) if runs_triton(self.device) else ([], 0)
        return [_Room(size, tiles, parts, bool(self._states))] * (1 + self.model.cross_attends)

    def _run_padded(self, size: int, spans: Sequence[np.ndarray] = ()) -> None:
        """What a graph holds: every address and shape depends on `size` alone. Only a CPU's attention needs `spans`."""
        self._output[:size] = self.model.forward(self._unpack(self._inputs, self._padded_rooms(size), spans))

    def _unpack(self, inputs: Tensor, rooms: list[_Room], spans: Sequence[np.ndarray]) -> Step:
        lengths = [sum(room.lengths) for room in rooms]
        *pieces, table = inputs.split([*lengths, len(inputs) - sum(lengths)])
        tokens = inputs[: rooms[0].lengths[0]].view(-1, Token.COLUMNS)
        ids, parents = self.chosen.index_select(1, tokens[:, Token.SOURCE])
        plans: list[Attention] = []
        for index, (room, piece) in enumerate(zip(rooms, pieces, strict=True)):
            own, runs, bounds, *tiles = piece.split(room.lengths)
            if runs_triton(self.device):
                tiles = [some.view(-1, Span.COLUMNS) for some in tiles]
                plans.append(TritonAttention(self._tiling, own, tiles, table, parents, room.parts))
            else:
                layout = Layout(tokens.numpy(), spans[index], table.numpy())
                plans.append(attention_cpu.CpuAttention(layout, parents, self.model.heads))
        recurrence: Recurrence | None = None
        if self._states and runs_triton(self.device):
            recurrence = TritonRecurrence(self._states, runs, bounds, tokens[:, Token.RUN], table, parents)
        elif self._states:
            recurrence = CpuRecurrence(self._states, runs.view(-1, Run.COLUMNS), table, parents)
        return Step(
            ids=torch.addcmul(tokens[:, Token.ID], ids, tokens[:, Token.PENDING]),
            positions=tokens[:, Token.POSITION : Token.POSITION + AXES].T,
            slots=tokens[:, Token.SLOT],
            attention=plans[0],
            cross_attention=plans[1] if self.model.cross_attends else None,
            recurrence=recurrence,
            caches=self._caches,
            beat=self.beat,
        )


def _integers(layouts: list[Layout], tiles: list[list[np.ndarray]], rooms: list[_Room]) -> np.ndarray:
    """All of a step's integers, for one copy: each layout's arrays, padded with zeros, then the table."""
    packed, start = np.zeros(sum(sum(room.lengths) for room in rooms) + len(layouts[0].table), np.int32), 0
    for layout, some, room in zip(layouts, tiles, rooms, strict=True):
        runs = bounds = packed[:0]
        if layout.runs is not None:
            runs, bounds = layout.runs, np.array([np.count_nonzero(layout.runs[:, Run.COUNT] == 1), len(layout.runs)])
        for array, length in zip([layout.tokens, runs, bounds, *some], room.lengths, strict=True):
            assert array.size <= length
            packed[start : start + array.size] = array.ravel()
            start += length
    packed[start:] = layouts[0].table
    return packed
