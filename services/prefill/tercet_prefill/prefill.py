"""The prefill scheduler: a token budget a step, spent on chunks of as many prompts as it covers."""

import bisect
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tercet_common.errors import InvalidRequestError
from tercet_core.batch import Batch, Chunk
from tercet_core.models.family import Family
from tercet_core.pages import PAGE, pages_for, prefix_keys, slots_of
from tercet_core.site import ROUTER, Role, Site
from tercet_prefill.outputs import Outputs
from tercet_prefill.snapshots import PromptState
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_WORTH_A_STEP = 128  # less text than this waits for the image that follows it


@dataclass(slots=True, eq=False)
class _Prompt:
    attempt: int
    decode: str
    order: pb.Prefill
    tokens: np.ndarray
    positions: np.ndarray
    reach: np.ndarray
    embedded: np.ndarray  # whether each token stands for an embedding, and
    embedding_slots: np.ndarray  # where that lies, once it has arrived
    keys: list[bytes]
    pages: list[int] = field(
        default_factory=list
    )  # once admitted: for keys and values, state, and the final hidden row
    state: PromptState | None = None
    stored: int = 0  # tokens whose keys and values came from the cache
    cached: int = 0  # those of them that need not be computed
    computed: int = 0
    offered: int = 0  # pages
    missing: list[int] = field(default_factory=list)  # images that have yet to arrive
    image_pages: dict[int, list[int]] = field(default_factory=dict)
    scores: list[api.Logprob] = field(default_factory=list)


class Prefill(Role):
    signals = ("prefill", "embedding_offer")

    def __init__(
        self, site: Site, family: Family, outputs: Outputs, alone: int, beside_decode: int, state_pages: int = 0
    ) -> None:
        """`alone` and `beside_decode` are token budgets."""
        self._site = site
        self._family = family
        self._is_source: bool = family.config.is_encoder_decoder  # the prompt is one span of embeddings
        self._outputs = outputs
        self._budgets = (alone, beside_decode)
        self._state_pages = state_pages
        self._prompts: dict[int, _Prompt] = {}
        self._queue: list[_Prompt] = []
        self._planned: list[tuple[_Prompt, Chunk, int]] = []

    def on_prefill(self, signal: pb.Signal) -> None:
        order = signal.prefill
        tokens = np.array(order.prompt.tokens, np.int32)
        # The router may have admitted it before this worker joined. In the queue, it would hold up all others for ever.
        if not order.pages and (needed := self._pages_for(len(tokens))) > self._site.kv.total:
            raise InvalidRequestError(f"The prompt needs {needed} KV pages, and the pool has {self._site.kv.total}.")
        embedded = np.zeros(len(tokens), bool)
        for image in order.prompt.images:
            own = tokens[image.start : image.end]
            embedded[image.start : image.end] = self._is_source or own == image.placeholder
        positions = self._family.positions(len(tokens), order.prompt.images)
        if order.prompt.long_rope and self._family.short_context:
            positions += self._family.short_context  # which tells `Rotary` to take the long frequencies
        self._prompts[signal.attempt] = prompt = _Prompt(
            signal.attempt,
            signal.sender,
            order,
            tokens,
            positions,
            self._family.reach(embedded),
            embedded,
            np.zeros_like(tokens),
            prefix_keys(order.prompt, tokens),
            offered=order.pages_present,
        )
        bisect.insort(self._queue, prompt, key=lambda other: (other.order.prompt.priority, other.order.prompt.arrival))

    def on_embedding_offer(self, signal: pb.Signal) -> None:
        offer = signal.embedding_offer
        if not (prompt := self._prompts.get(signal.attempt)):
            return

        def arrived() -> None:
            if prompt.attempt in self._prompts:
                image = prompt.order.prompt.images[offer.index]
                places = image.start + np.flatnonzero(prompt.embedded[image.start : image.end])
                prompt.embedding_slots[places] = slots_of(prompt.image_pages[offer.index])[: len(places)]
                prompt.missing.remove(offer.index)

        if signal.sender == self._site.id:
            self._site.embeddings.share(offer.pages)
            prompt.image_pages[offer.index] = list(offer.pages)
            arrived()
        else:
            self._site.pull(signal, "embeddings", offer, prompt.image_pages[offer.index], arrived)

    def plan(self, batch: Batch) -> None:
        budget = self._budgets[batch.decoding > 0]
        if batch.decoding < budget // 2:
            budget -= batch.decoding  # a round total suits the matrix units
        admitting = True
        for prompt in self._queue:
            # Text is admitted late, when more of it may be cached; images early, so that the encoder works ahead.
            # Nothing overtakes a prompt that waits for room, but for one that brings its own and will give it back.
            due = not prompt.pages and (budget > 0 or prompt.order.prompt.images)
            if due and (admitting or prompt.order.pages):
                admitting &= self._admit(prompt)
            if prompt.pages and budget > 0 and (chunk := self._next_chunk(prompt, budget)):
                if prompt.computed == prompt.cached:
                    self._site.mark(prompt.attempt, pb.Mark.PREFILL_BEGUN)
                self._planned.append((prompt, chunk, batch.add_chunk(chunk)))
                budget -= len(chunk.tokens)

    def _pages_for(self, tokens: int) -> int:
        return pages_for(tokens) + self._state_pages + 1

    def _admit(self, prompt: _Prompt) -> bool:
        """Reserve KV pages, then room for embeddings, and only then ask for those."""
        site, order, images = self._site, prompt.order, prompt.order.prompt.images
        if order.pages:
            pages, cached = list(order.pages), order.pages_present
            site.kv.share(pages)
        elif taken := site.kv.take(self._pages_for(len(prompt.tokens)), prompt.keys):
            pages, cached = taken
        else:
            return False
        state, stored, length = None, cached, len(prompt.tokens)
        if self._state_pages:
            state = PromptState(site, pages[pages_for(length) : -1], prompt.keys, length, stored)
            cached = state.start
        missing = [index for index, image in enumerate(images) if image.end > cached * PAGE]
        if order.encoder != site.id:
            sizes = {index: pages_for(images[index].embeddings) for index in missing}
            if sum(sizes.values()) > site.embeddings.available:
                site.kv.release(pages + (state.held if state else []))
                return False
            prompt.image_pages = {index: site.embeddings.take_fresh(size) for index, size in sizes.items()}
        prompt.pages, prompt.missing, prompt.state, prompt.stored = pages, missing, state, stored * PAGE
        prompt.cached = prompt.computed = cached * PAGE
        if images:
            source = images[0] if self._is_source else None
            embed = pb.Embed(images=missing, source=source, priority=order.prompt.priority)
            site.mark(prompt.attempt, pb.Mark.ENCODE_ASKED, len(missing))
            site.send(prompt.attempt, order.encoder, embed=embed)
        return True

    def _next_chunk(self, prompt: _Prompt, budget: int) -> Chunk | None:
        start, length = prompt.computed, len(prompt.tokens)
        ready = prompt.order.prompt.images[prompt.missing[0]].start if prompt.missing else length
        if ready < length and ready - start < _WORTH_A_STEP and not prompt.embedded[start:ready].any():
            return None
        end = min(start + budget, ready)
        end = int(prompt.reach[(prompt.state.limit(start, end) if prompt.state else end) - 1]) + 1
        embedded = np.flatnonzero(prompt.embedded[start:end])
        return Chunk(
            tokens=prompt.tokens[start:end],
            positions=prompt.positions[:, start:end],
            reach=prompt.reach[start:end],
            slots=slots_of(prompt.pages[: pages_for(end)])[:end],
            embedded=embedded,
            embedding_slots=prompt.embedding_slots[start + embedded],
            outputs=end - start if prompt.order.prompt.HasField("logprobs") else end == length and not self._is_source,
            carry=prompt.state.carry(end) if prompt.state else None,
            stored=max(prompt.stored - start, 0),
        )

    def launch(self, batch: Batch, hidden: Any) -> bool:
        planned, self._planned = self._planned, []
        planned = [entry for entry in planned if entry[0].attempt in self._prompts]
        finals = {
            row + chunk.outputs - 1: prompt.pages[-1]
            for prompt, chunk, row in planned
            if len(chunk.slots) == len(prompt.tokens) and chunk.outputs
        }
        if finals:
            self._outputs.keep_final_rows(hidden, list(finals), list(finals.values()))
        for prompt, chunk, row in planned:
            start, prompt.computed = prompt.computed, len(chunk.slots)
            if prompt.order.prompt.HasField("logprobs"):
                following = prompt.tokens[start + 1 : prompt.computed + 1]
                scores = self._outputs.score(hidden, row, following, prompt.order.prompt.logprobs)
                self._site.after_device(partial(self._report_scores, prompt, scores, prompt.computed))
            self._hand_over(prompt, start)
        if planned:
            self._site.after_device(lambda: None)  # so that the host does not run ahead without bound
        return bool(planned)

    def _report_scores(self, prompt: _Prompt, scores: Any, computed: int) -> None:
        prompt.scores += scores()
        if computed == len(prompt.tokens):
            self._site.send(prompt.attempt, ROUTER, prompt_scores=pb.PromptScores(logprobs=prompt.scores))

    def _hand_over(self, prompt: _Prompt, start: int) -> None:
        """Publish and offer the pages that the chunk from `start` has filled, and free the embeddings it has used."""
        site, full = self._site, prompt.computed // PAGE
        site.kv.publish(prompt.keys[start // PAGE : full], prompt.pages[start // PAGE : full])
        if prompt.state:
            prompt.state.launched(prompt.computed)
        for index in list(prompt.image_pages):
            if prompt.order.prompt.images[index].end <= prompt.computed:
                site.free(site.embeddings, prompt.image_pages.pop(index))
        if prompt.computed == len(prompt.tokens):
            handoff = pb.Handoff(next_position=int(prompt.positions.max()) + 1, cached_tokens=prompt.cached)
            offer = pb.Offer(pages=prompt.pages[prompt.offered :], index=prompt.offered, handoff=handoff)
            site.offer(prompt.attempt, prompt.decode, "kv", offer)
            self.end(prompt.attempt)
        elif full > prompt.offered and prompt.decode != site.id:
            offer = pb.Offer(pages=prompt.pages[prompt.offered : full], index=prompt.offered)
            site.offer(prompt.attempt, prompt.decode, "kv", offer)
            prompt.offered = full

    def end(self, attempt: int) -> None:
        if prompt := self._prompts.pop(attempt, None):
            self._queue.remove(prompt)
            self._site.free(self._site.kv, prompt.pages + (prompt.state.held if prompt.state else []))
            for pages in prompt.image_pages.values():
                self._site.free(self._site.embeddings, pages)
