"""From logits to the float32 scores that a search works on, and the best of them. Nothing here sorts a vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet_core.devices import runs_triton
from tercet_core.kernels import selection_cpu
from tercet_core.kernels.launch import address

BLOCK = 128
"""Rows of scores are padded to whole blocks, so that a search can look at blocks first and tokens second."""


def score(logits: Tensor, sources: Tensor, plain: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    """The scores of rows `sources` of the logits, and each one's log-sum-exp.

    Rows from `plain` on become log-probabilities. Ids past the vocabulary count in the sum, then get minus infinity.
    """
    if not runs_triton(logits.device):
        return score_on_cpu(logits, sources, plain, vocabulary)
    width = logits.shape[1]
    scores = torch.empty(len(sources), triton.cdiv(width, BLOCK) * BLOCK, dtype=torch.float32, device=logits.device)
    lse = scores.new_empty(len(sources))
    _score[(len(sources),)](logits, sources, scores, lse, plain, vocabulary, width, scores.shape[1], 8192, num_warps=16)
    return scores, lse


def score_on_cpu(logits: Tensor, sources: Tensor, plain: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    logits, rows, width = logits.float().contiguous(), len(sources), logits.shape[1]
    scores, lse = logits.new_empty(rows, width + -width % BLOCK), logits.new_empty(rows)
    given = (logits.data_ptr(), width, address(sources, torch.int64), rows)
    selection_cpu.SCORE(*given, scores.data_ptr(), scores.shape[1], lse.data_ptr(), plain, vocabulary)
    return scores, lse


@triton.jit(do_not_specialize=["plain"])
def _score(
    logits: tl.tensor,
    sources: tl.tensor,
    scores: tl.tensor,
    lse: tl.tensor,
    plain: int,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += tl.load(sources + row).to(tl.int64) * WIDTH
    best, total = tl.full([STEP], -1e30, tl.float32), tl.zeros([STEP], tl.float32)
    for start in tl.range(0, WIDTH, STEP, num_stages=3):
        column = start + tl.arange(0, STEP)
        x = tl.load(logits + column, column < WIDTH, -float("inf")).to(tl.float32)
        raised = tl.maximum(best, x)
        total = total * tl.exp(best - raised) + tl.exp(x - raised)
        best = raised
    top = tl.max(best)
    log_total = tl.log(tl.sum(total * tl.exp(best - top)))
    tl.store(lse + row, top + log_total)
    for start in tl.range(0, PADDED, STEP, num_stages=3):
        column = start + tl.arange(0, STEP)
        x = tl.load(logits + column, column < WIDTH, 0.0).to(tl.float32)
        x = tl.where(row >= plain, x - top - log_total, x)
        tl.store(scores + row * PADDED + column, tl.where(column < VOCABULARY, x, -float("inf")), column < PADDED)


def mask(scores: Tensor, rows: Tensor, bits: Tensor) -> None:
    """Rule out, in row `rows[i]`, each token whose bit in `bits[i]` (int32 words) is 0."""
    if not runs_triton(scores.device):
        return mask_on_cpu(scores, rows, bits)
    _mask[(len(rows), triton.cdiv(bits.shape[1], 128))](scores, rows, bits, scores.shape[1], bits.shape[1], 128)


def mask_on_cpu(scores: Tensor, rows: Tensor, bits: Tensor) -> None:
    given = (address(scores, torch.float32), scores.shape[1], address(rows, torch.int64), len(rows))
    selection_cpu.MASK(*given, address(bits, torch.int32), bits.shape[1])


@triton.jit
def _mask(
    scores: tl.tensor, rows: tl.tensor, bits: tl.tensor, PADDED: tl.constexpr, WORDS: tl.constexpr, STEP: tl.constexpr
) -> None:
    word, bit = tl.program_id(1) * STEP + tl.arange(0, STEP)[:, None], tl.arange(0, 32)[None, :]
    allowed = tl.load(bits + tl.program_id(0) * WORDS + word, word < WORDS, -1) >> bit & 1
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    tl.store(scores + row * PADDED + word * 32 + bit, -float("inf"), allowed == 0)


def best(scores: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` highest of scores [groups, rows, padded] + offsets [groups, rows] in each group, best first.

    Returns their values, rows and tokens. They all lie in the `count` blocks with the highest maxima.
    """
    groups, rows, padded = scores.shape
    blocks = scores.view(groups, rows, -1, BLOCK)
    peaks = (blocks.amax(3) + offsets[:, :, None]).view(groups, -1)
    chosen = peaks.topk(min(count, peaks.shape[1]), sorted=False).indices
    near = blocks.view(groups, -1, BLOCK).gather(1, chosen[:, :, None].expand(-1, -1, BLOCK))
    near = (near + offsets.gather(1, chosen // (padded // BLOCK))[:, :, None]).view(groups, -1)
    values, places = near.topk(min(count, near.shape[1]))
    places = chosen.gather(1, places // BLOCK) * BLOCK + places % BLOCK
    return values, places // padded, places % padded
