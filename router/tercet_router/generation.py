"""A request's life at the router: check it, build its prompt and Job, dispatch it, and write what comes back."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_common.text import TextRules
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers
from tercet_router.chat import RenderedChat
from tercet_router.checks import at_most, check_request, known_tokens
from tercet_router.choices import Choices, spell
from tercet_router.dispatch import Dispatcher
from tercet_router.jobs import JobBuilder
from tercet_router.languages import Languages
from tercet_router.prompts import Prompts
from tercet_router.template import ChatTemplate
from tercet_router.ticket import Ticket
from tercet_router.timeline import Timeline
from tercet_router.tokenizer import Tokenizer

Send = Callable[[api.GenerateResponse], Awaitable[None]]

# Tokenize and Detokenize serve texts longer than the context, so that a client can count and cut them.
MAX_TOKENIZED = 1 << 20
# Up to this many bytes, preparing a request takes about a millisecond, and a thread would add more than it saves.
_INLINE_BYTES = 4096


class Generator:
    def __init__(
        self,
        settings: Settings,
        facts: workers.ModelFacts,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        dispatcher: Dispatcher,
    ) -> None:
        self._settings = settings
        self._facts = facts
        self._tokenizer = tokenizer
        self._dispatcher = dispatcher
        self._takes_chats = template is not None or facts.encoder_decoder
        self._prompts = Prompts(settings, facts, tokenizer, template)
        self._jobs = JobBuilder(settings, facts, tokenizer.spellings)
        self._languages = Languages(tokenizer.pretrained, facts.vocabulary)
        tokenizer.vocabulary.widen(facts.vocabulary)

    async def model(self) -> api.Model:
        model = api.Model(
            name=self._settings.name,
            max_model_len=self._facts.max_model_len,
            takes_images=self._facts.HasField("image_marker"),
            takes_videos=self._facts.HasField("video_marker"),
            takes_chats=self._takes_chats,
            encoder_decoder=self._facts.encoder_decoder,
        )
        if self._settings.generation_config == "model":
            model.default_sampling.CopyFrom(self._jobs.default_sampling)
        return model

    async def generate(
        self, request: api.GenerateRequest, send: Send | None, timeline: Timeline
    ) -> api.GenerateResponse:
        """Returns the answer's last message. Earlier ones go to `send`; without it, the last has everything."""
        size = request.ByteSize()
        await _run(size, check_request, request, self._settings, self._facts.vocabulary)
        request_id = timeline.request_id
        with self._dispatcher.open(request_id, timeline) as ticket:
            chat, job = await _run(size, self._prepare, request)
            await self._fill_prompt(ticket, request, chat, job.prompt, size, self._facts.max_model_len)
            self._languages.apply(request, job)
            prompt, field = job.prompt.tokens[:], "messages" if chat else "prompt"
            if not prompt:
                raise InvalidRequestError("The prompt is empty.", field)
            known_tokens(prompt, self._facts.vocabulary, field)  # A tokenizer may know more tokens than its model.
            self._jobs.fit(request, job, self._dispatcher.card())
            job.request_id, job.stream = request_id, send is not None
            choices = Choices(self._text_rules(request, job), self._tokenizer.vocabulary, chat.reply if chat else None)

            try:
                await ticket.start(job)
            except InvalidRequestError as error:
                if chat and error.field == "structural_tag":  # It may be the tag that stands for the reply's form.
                    raise chat.reply.blame(error) from None
                raise
            response = api.GenerateResponse(request_id=request_id)
            if send:
                await send(response)
                response = api.GenerateResponse(request_id=request_id)
            waiting: list[workers.Tokens] = []
            first, running_usage = True, request.running_usage
            try:
                async for reports in ticket:
                    if first:
                        first = False
                        self._write_prompt(request, prompt, ticket, response)
                    if not send or reports[-1].last:
                        waiting += reports
                        continue
                    choices.write(reports, response)
                    if running_usage:
                        choices.count(response.usage, len(prompt))
                    await send(response)
                    response = api.GenerateResponse(request_id=request_id)
                choices.write(waiting, response)
            finally:
                timeline.completion_tokens = choices.tokens

        choices.count(response.usage, len(prompt))
        response.usage.cached_tokens = waiting[-1].cached_tokens
        return response

    async def tokenize(self, asked: api.TokenizeRequest) -> api.TokenIds:
        request = api.GenerateRequest(**{field.name: value for field, value in asked.ListFields()})
        size, prompt = request.ByteSize(), workers.Prompt()
        with self._dispatcher.open(uuid.uuid4().hex) as ticket:
            chat = await _run(size, self._prompts.render, request.chat) if request.HasField("chat") else None
            await self._fill_prompt(ticket, request, chat, prompt, size, max(MAX_TOKENIZED, self._facts.max_model_len))
        return api.TokenIds(ids=prompt.tokens)

    async def detokenize(self, tokens: api.TokenIds) -> api.DetokenizeResponse:
        at_most(len(tokens.ids), max(MAX_TOKENIZED, self._facts.max_model_len), "tokens", "tokens")
        known_tokens(tokens.ids, self._facts.vocabulary, "tokens")
        return api.DetokenizeResponse(text=await _run(len(tokens.ids), self._tokenizer.decode, tokens.ids))

    def _prepare(self, request: api.GenerateRequest) -> tuple[RenderedChat | None, workers.Job]:
        chat = self._prompts.render(request.chat) if request.HasField("chat") else None
        kind = request.grammar.WhichOneof("kind")
        grammar = request.grammar if kind and (kind != "json_object" or request.grammar.json_object) else None
        if chat:
            chat.reply.answer = grammar
            grammar = chat.reply.grammar()
        return chat, self._jobs.build(request, grammar)

    async def _fill_prompt(
        self,
        ticket: Ticket,
        request: api.GenerateRequest,
        chat: RenderedChat | None,
        prompt: workers.Prompt,
        size: int,
        limit: int,
    ) -> None:
        layouts: Sequence[workers.ImageLayout] = ()
        if chat and chat.images:
            describe = workers.Describe(
                images=chat.images,
                videos=chat.videos,
                options_json=request.chat.image_options_json,
                cache_salt=request.cache_salt,
                priority=request.priority,
            )
            try:
                layouts = await ticket.describe(describe)
            except InvalidRequestError as error:
                raise InvalidRequestError(error.message, error.field or "messages") from None
        await _run(len(chat.text) if chat else size, self._prompts.fill, prompt, request, chat, layouts, limit)

    def _text_rules(self, request: api.GenerateRequest, job: workers.Job) -> TextRules:
        vocabulary = self._tokenizer.vocabulary
        # The space before a first word belongs to the output only where the output continues the prompt.
        new_text = self._facts.encoder_decoder or (request.HasField("chat") and not request.chat.continue_final_message)
        return TextRules(
            pieces=vocabulary.spelling(job.skip_special_tokens),
            stop_strings=[string.encode() for string in job.stops.strings],
            stop_tokens=frozenset(job.stops.tokens),
            include_stop=job.stops.include_string,
            strip_space=vocabulary.leading_space and new_text and not request.grammar.WhichOneof("kind"),
        )

    def _write_prompt(
        self, request: api.GenerateRequest, prompt: list[int], ticket: Ticket, response: api.GenerateResponse
    ) -> None:
        if request.echo:
            response.prompt_tokens.extend(prompt)
            as_given = request.HasField("prompt") and not request.truncate_prompt_tokens
            response.prompt_text = request.prompt if as_given else self._tokenizer.decode(prompt)
        if request.HasField("prompt_logprobs"):
            response.prompt_logprobs.add(token=prompt[0])
            response.prompt_logprobs.extend(ticket.prompt_logprobs)
            spell(response.prompt_logprobs, self._tokenizer.vocabulary.pieces)


async def _run[T](size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Keeps work on a large input off the event loop."""
    return work(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(work, *arguments)
