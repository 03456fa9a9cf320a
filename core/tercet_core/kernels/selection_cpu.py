"""`scores.score`, `scores.mask` and `sampling.draw` on a CPU, in Numba. A thread takes a row at a time."""

from typing import Any

import numpy as np
from numba import carray

from tercet_core.kernels.launch import Kernel, arguments, shares
from tercet_core.kernels.vectors import (
    LOG2_E,
    NARROW,
    above,
    copy,
    exp2,
    inner,
    larger,
    largest,
    load,
    pointer,
    spread,
    store,
    total,
)

_LEAST = np.float32(-1e38)
_WORD = 0xFFFFFFFF
_SCORE = arguments("logits width sources rows scores padded lse plain vocabulary")
_MASK = arguments("scores padded places rows bits words")
_DRAW = arguments("scores rows blocks block knobs keys tokens")


@inner
def _peak(floats: Any, count: int, floor: float) -> Any:
    best = spread(-np.inf, NARROW)
    for place in range(0, count, NARROW):
        best = larger(above(load(floats + place, NARROW), floor), best)
    return largest(best)


def _score(record: Any) -> None:
    call = carray(record, 1, _SCORE)[0]
    for row, _ in shares(record, call.rows):
        scores, source = pointer(call.scores, np.float32) + row * call.padded, pointer(call.sources, np.int64)[row]
        copy(scores, pointer(call.logits, np.float32) + source * call.width, call.width)
        for place in range(call.width, call.padded):
            scores[place] = -np.inf
        top, masses = _peak(scores, call.padded, np.float32(-np.inf)), spread(0, NARROW)
        for place in range(0, call.padded, NARROW):
            masses = masses + exp2((load(scores + place, NARROW) - spread(top, NARROW)) * spread(LOG2_E, NARROW))
        log_total = np.log(total(masses))
        pointer(call.lse, np.float32)[row] = top + log_total
        for place in range(0, call.padded if row >= call.plain else 0, NARROW):
            store(scores + place, load(scores + place, NARROW) - spread(top, NARROW) - spread(log_total, NARROW))
        for place in range(call.vocabulary, call.padded):
            scores[place] = -np.inf


def _mask(record: Any) -> None:
    call = carray(record, 1, _MASK)[0]
    for row, _ in shares(record, call.rows):
        scores = pointer(call.scores, np.float32) + pointer(call.places, np.int64)[row] * call.padded
        for word in range(call.words):
            bits = pointer(call.bits, np.int32)[row * call.words + word]
            for bit in range(32 if bits != -1 else 0):
                scores[word * 32 + bit] = scores[word * 32 + bit] if bits >> bit & 1 else -np.inf


@inner
def _mix(x: int) -> int:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x046CA68B & _WORD
    return x ^ x >> 16


@inner
def _gumbel(low: int, high: int, counter: int) -> Any:
    bits = _mix(_mix(counter ^ low) + high & _WORD)
    return -np.log(-np.log(np.float32(((bits >> 9) + 0.5) / (1 << 23))))


@inner
def _race(call: Any, scores: Any, temperature: Any, floor: Any, low: int, high: int, turn: int) -> tuple[int, float]:
    """Draw among the scores above the floor. Returns the token and the log of their mass."""
    sampled = temperature > 0
    scale = np.float32(1 / temperature if sampled else 1)
    lead, winner, whole = -np.inf, 0, np.float64(_LEAST)
    for block in range(call.blocks):
        own = scores + block * call.block
        peak = _peak(own, call.block, floor)
        value = np.float64(peak * scale)
        if sampled and value > whole - 32:  # what is further behind could neither win nor count
            masses, rate = spread(0, NARROW), spread(scale * LOG2_E, NARROW)
            for place in range(0, call.block, NARROW):
                masses = masses + exp2((above(load(own + place, NARROW), floor) - spread(peak, NARROW)) * rate)
            mass = total(masses)
            value += np.log(mass) if mass > 1 else 0  # it is NaN if the peak is infinite
            whole = max(whole, value) + np.log1p(np.exp(-abs(whole - value)))
            value += _gumbel(low, high, turn << 16 | block)
        if value > lead:
            lead, winner = value, block
    lead, token = -np.inf, winner * call.block
    for lane in range(call.block):
        score = scores[winner * call.block + lane]
        value = np.float64(score * scale) + (_gumbel(low, high, turn << 16 | 1 << 15 | lane) if sampled else 0)
        if score > floor and value > lead:
            lead, token = value, winner * call.block + lane
    return token, whole


def _draw(record: Any) -> None:
    call = carray(record, 1, _DRAW)[0]
    for row, _ in shares(record, call.rows):
        scores = pointer(call.scores, np.float32) + row * call.blocks * call.block
        knobs, keys = pointer(call.knobs, np.float32) + 3 * row, pointer(call.keys, np.uint32) + 3 * row
        low, high, turn = np.int64(keys[0]), _mix(np.int64(keys[1]) + _mix(np.int64(keys[2])) & _WORD), 0
        temperature, top_p, floor = knobs[0], knobs[1], knobs[2]
        token, whole = _race(call, scores, temperature, floor, low, high, turn)
        outside = temperature > 0 and top_p < 1 and whole > _LEAST
        while outside:
            # One pass weighs what lies above the token, and draws from it in case that fills the nucleus.
            turn += 1
            other, mass = _race(call, scores, temperature, scores[token], low, high, turn)
            outside = mass > _LEAST and np.exp(mass - whole) >= top_p
            token = other if outside else token
        pointer(call.tokens, np.int64)[row] = token


SCORE, MASK, DRAW = Kernel(_score, _SCORE), Kernel(_mask, _MASK), Kernel(_draw, _DRAW)
