"""One prompt in prefill: how far it has come, and what its next chunk holds."""

import numpy as np

from tercet_core.batch import Chunk
from tercet_core.footprint import Footprint, rank_of
from tercet_core.models.family import Family
from tercet_core.pages import pages_for, slots_of
from tercet_prefill.snapshots import PromptState
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as pb

_WORTH_A_STEP = 128  # less text than this waits for the image that follows it


class Prompt:
    def __init__(self, signal: pb.Signal, family: Family, state_pages: int) -> None:
        self.attempt, self.decode, self.order = signal.attempt, signal.sender, signal.prefill
        asked = self.order.prompt
        self.rank = rank_of(asked)
        self.footprint = Footprint(asked, state_pages)
        self.tokens = self.footprint.tokens
        self.is_source: bool = family.config.is_encoder_decoder
        """An encoder-decoder's prompt is one span of embeddings, and has no hidden rows."""
        self.positions = family.positions(len(self.tokens), asked.images)
        if asked.long_rope and family.short_context:
            self.positions += family.short_context  # which tells `Rotary` to take the long frequencies
        self._embedded = np.zeros(len(self.tokens), bool)  # whether each token stands for an embedding, and
        self._embedding_slots = np.zeros_like(self.tokens)  # where that lies, once it has arrived
        for image in asked.images:
            own = slice(image.start, image.end)
            self._embedded[own] = self.is_source or self.tokens[own] == image.placeholder
        self._reach = family.reach(self._embedded)

        self.pages: list[int] = []  # none until it is admitted
        self.state: PromptState | None = None
        self.stored = 0  # tokens whose keys and values came from the cache
        self.cached = 0  # those of them that need not be computed
        self.computed = 0
        self.offered = self.order.pages_present  # pages
        self.missing: list[int] = []  # images that have yet to arrive
        self.image_pages: dict[int, list[int]] = {}
        self.scores: list[api.Logprob] = []

    def receive(self, index: int) -> None:
        """An image's embeddings are in its pages."""
        image = self.order.prompt.images[index]
        places = image.start + np.flatnonzero(self._embedded[image.start : image.end])
        self._embedding_slots[places] = slots_of(self.image_pages[index])[: len(places)]
        self.missing.remove(index)

    def next_chunk(self, budget: int) -> Chunk | None:
        """None while it waits for an image."""
        start, length = self.computed, len(self.tokens)
        ready = self.order.prompt.images[self.missing[0]].start if self.missing else length
        if ready < length and ready - start < _WORTH_A_STEP and not self._embedded[start:ready].any():
            return None
        end = min(start + budget, ready)
        end = int(self._reach[(self.state.limit(start, end) if self.state else end) - 1]) + 1
        embedded = np.flatnonzero(self._embedded[start:end])
        return Chunk(
            tokens=self.tokens[start:end],
            positions=self.positions[:, start:end],
            reach=self._reach[start:end],
            slots=slots_of(self.pages[: pages_for(end)])[:end],
            embedded=embedded,
            embedding_slots=self._embedding_slots[start + embedded],
            outputs=end - start if self.order.prompt.HasField("logprobs") else end == length and not self.is_source,
            carry=self.state.carry(end) if self.state else None,
            stored=max(self.stored - start, 0),
        )
