"""The prefill scheduler: a token budget a step, spent on chunks of as many prompts as it covers."""

import bisect
from functools import partial
from operator import attrgetter
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_core.batch import Batch, Chunk
from tercet_core.models.family import Family
from tercet_core.pages import PAGE, pages_for
from tercet_core.site import ROUTER, Role, Site
from tercet_prefill.outputs import Outputs
from tercet_prefill.prompt import Prompt
from tercet_prefill.snapshots import PromptState
from tercet_proto import workers_pb2 as pb


class Prefill(Role):
    signals = ("prefill", "embedding_offer")

    def __init__(
        self, site: Site, family: Family, outputs: Outputs, *, budgets: tuple[int, int], state_pages: int
    ) -> None:
        """`budgets` are the tokens of a step: alone, and beside decoding."""
        self._site = site
        self._family = family
        self._outputs = outputs
        self._budgets = budgets
        self._state_pages = state_pages
        self._prompts: dict[int, Prompt] = {}
        self._queue: list[Prompt] = []  # by rank
        self._planned: list[tuple[Prompt, Chunk, int]] = []

    def on_prefill(self, signal: pb.Signal) -> None:
        prompt, total = Prompt(signal, self._family, self._state_pages), self._site.kv.total
        # The router may have admitted it before this worker joined. In the queue, it would hold up all others for ever.
        if not prompt.order.pages and prompt.footprint.size > total:
            raise InvalidRequestError(f"The prompt needs {prompt.footprint.size} KV pages, and the pool has {total}.")
        self._prompts[signal.attempt] = prompt
        bisect.insort(self._queue, prompt, key=attrgetter("rank"))

    def on_embedding_offer(self, signal: pb.Signal) -> None:
        offer = signal.embedding_offer
        if not (prompt := self._prompts.get(signal.attempt)):
            return
        if signal.sender == self._site.id:
            self._site.embeddings.share(offer.pages)
            prompt.image_pages[offer.index] = list(offer.pages)
            prompt.receive(offer.index)
        else:
            pages = prompt.image_pages[offer.index]
            self._site.pull(signal, "embeddings", offer, pages, partial(prompt.receive, offer.index))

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
            if prompt.pages and budget > 0 and (chunk := prompt.next_chunk(budget)):
                if prompt.computed == prompt.cached:
                    self._site.mark(prompt.attempt, pb.Mark.PREFILL_BEGUN)
                self._planned.append((prompt, chunk, batch.add_chunk(chunk)))
                budget -= len(chunk.tokens)

    def _admit(self, prompt: Prompt) -> bool:
        """Reserve KV pages, then room for embeddings, and only then ask for those."""
        site, order, images, footprint = self._site, prompt.order, prompt.order.prompt.images, prompt.footprint
        if order.pages:
            pages, cached = list(order.pages), order.pages_present
            site.kv.share(pages)
        elif taken := site.kv.take(footprint.size, footprint.keys):
            pages, cached = taken
        else:
            return False
        state, stored = None, cached
        if own := pages[footprint.state]:
            state = PromptState(site, own, footprint, stored)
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
            source = images[0] if prompt.is_source else None
            embed = pb.Embed(images=missing, source=source, priority=order.prompt.priority)
            site.mark(prompt.attempt, pb.Mark.ENCODE_ASKED, len(missing))
            site.send(prompt.attempt, order.encoder, embed=embed)
        return True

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
        return bool(planned)

    def _report_scores(self, prompt: Prompt, scores: Any, computed: int) -> None:
        prompt.scores += scores()
        if computed == len(prompt.tokens):
            self._site.send(prompt.attempt, ROUTER, prompt_scores=pb.PromptScores(logprobs=prompt.scores))

    def _hand_over(self, prompt: Prompt, start: int) -> None:
        """Publish and offer the pages that the chunk from `start` has filled, and free the embeddings it has used."""
        site, full = self._site, prompt.computed // PAGE
        site.kv.publish(prompt.footprint.keys[start // PAGE : full], prompt.pages[start // PAGE : full])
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
