"""From a request's input to the prompt's tokens, with each image's marker replaced by what the encoder described."""

from collections.abc import Sequence

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers
from tercet_router.chat import ChatRenderer, RenderedChat
from tercet_router.checks import at_most, known_tokens, parse_object
from tercet_router.template import TEXTS_ONLY, ChatTemplate
from tercet_router.tokenizer import Keep, Tokenizer, too_long


class Prompts:
    def __init__(
        self, settings: Settings, facts: workers.ModelFacts, tokenizer: Tokenizer, template: ChatTemplate | None
    ) -> None:
        self._settings = settings
        self._facts = facts
        self._tokenizer = tokenizer
        marker = facts.image_marker if facts.HasField("image_marker") else None
        self._marker = "" if marker is None else tokenizer.name(marker)
        # transformers' processors add the tokenizer's special tokens to a rendered chat; its tokenizers do not.
        self._chat_special = bool(self._marker)
        if template is None and facts.encoder_decoder:
            template, self._chat_special = ChatTemplate(TEXTS_ONLY, {}), True
        self._chats = ChatRenderer(template, tokenizer, marker) if template else None

    def render(self, chat: api.Chat) -> RenderedChat:
        if self._chats is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start the server with --chat-template.",
                "messages",
            )
        rendered = self._chats.render(chat)
        at_most(len(rendered.images), self._settings.max_images, "messages", "images (--max-images)")
        if rendered.images and (markers := rendered.text.count(self._marker)) != len(rendered.images):
            raise InvalidRequestError(
                f"The chat template placed {markers} of the {len(rendered.images)} images. Put them in user messages.",
                "messages",
            )
        parse_object(chat.image_options_json, "mm_processor_kwargs")
        return rendered

    def fill(
        self,
        prompt: workers.Prompt,
        request: api.GenerateRequest,
        chat: RenderedChat | None,
        layouts: Sequence[workers.ImageLayout],
        limit: int,
    ) -> None:
        """Sets the prompt's tokens, at most `limit` of them, and its images."""
        keep, limit = self._cut(request, limit) if request.truncate_prompt_tokens else (None, limit)
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        if chat is not None:
            bos = self._tokenizer.pretrained.bos_token
            if special is None:
                special = self._chat_special and not (bos and chat.text.startswith(bos))
            if layouts:
                self._fill_with_images(prompt, chat.text, layouts, limit, special, cut=keep is not None)
                return
            tokens = self._tokenizer.encode(
                chat.text, limit, special=special, escaped=True, keep=keep, field="messages"
            )
        elif request.HasField("prompt"):
            special = special is not False
            tokens = self._tokenizer.encode(request.prompt, limit, special=special, keep=keep, field="prompt")
        elif request.HasField("prompt_tokens"):
            given = request.prompt_tokens.ids
            if len(given) > limit and keep is None:
                raise too_long(len(given), limit, "prompt")
            tokens = given[:limit] if keep == "start" else given[max(0, len(given) - limit) :]
            known_tokens(tokens, self._facts.vocabulary, "prompt")
        else:
            raise InvalidRequestError("The request needs one of prompt, prompt_tokens and chat.", "prompt")
        prompt.tokens.extend(tokens)

    def _cut(self, request: api.GenerateRequest, context: int) -> tuple[Keep, int]:
        """Which part of a long prompt is kept, and how many tokens of it."""
        # An article is read from its start; a text that is to be continued needs its end.
        article = self._facts.encoder_decoder
        start = request.truncate_keeps_start if request.HasField("truncate_keeps_start") else article
        length = min(request.truncate_prompt_tokens, context)
        output = request.max_tokens if request.HasField("max_tokens") else 1
        if length == context and not article and output < context:
            length -= output
        return "start" if start else "end", length

    def _fill_with_images(
        self,
        prompt: workers.Prompt,
        text: str,
        layouts: Sequence[workers.ImageLayout],
        limit: int,
        special: bool,
        cut: bool,
    ) -> None:
        # Plain text at an image's edge (Gemma's blank lines) merges with the text beside it, so it goes in as text.
        first, *rest = text.split(self._marker)
        pieces, cores = [first], []
        for layout, following in zip(layouts, rest, strict=True):
            before, core, after = self._split_edges(list(layout.tokens))
            pieces += [before, self._marker, after, following]
            cores.append(core)
        most = max(limit, self._facts.max_model_len)
        tokens = self._tokenizer.encode("".join(pieces), most, special=special, escaped=True, field="messages")

        done = 0
        for layout, core in zip(layouts, cores, strict=True):
            place = tokens.index(self._facts.image_marker, done)
            prompt.tokens.extend(tokens[done:place])
            image = prompt.images.add()
            image.CopyFrom(layout)
            image.ClearField("tokens")
            image.start, image.end = len(prompt.tokens), len(prompt.tokens) + len(core)
            prompt.tokens.extend(core)
            done = place + 1
        prompt.tokens.extend(tokens[done:])
        if len(prompt.tokens) > limit:
            bound = "truncate_prompt_tokens cannot cut images, and is" if cut else "the maximum context length is"
            raise InvalidRequestError(
                f"With its images the prompt has {len(prompt.tokens)} tokens, but {bound} {limit} tokens. "
                "Send less text or fewer images, or lower their detail.",
                "truncate_prompt_tokens" if cut else "messages",
            )

    def _split_edges(self, tokens: list[int]) -> tuple[str, list[int], str]:
        """The white space before an image's own tokens, those tokens, and the white space after them."""
        pieces = self._tokenizer.vocabulary.pieces
        solid = [place for place, token in enumerate(tokens) if not pieces[token].isspace()]
        start, end = solid[0], solid[-1] + 1
        before, after = (b"".join(pieces[token] for token in edge).decode() for edge in (tokens[:start], tokens[end:]))
        return before, tokens[start:end], after
