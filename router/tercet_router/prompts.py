"""From a request's input to the prompt's tokens, with each image or video as the encoder described it."""

import re
from collections.abc import Sequence

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers
from tercet_router.chat import ChatRenderer, RenderedChat
from tercet_router.checks import at_most, known_tokens, parse_object
from tercet_router.template import TEXTS_ONLY, ChatTemplate
from tercet_router.tokenizer import Keep, Tokenizer, too_long

_KINDS = ("image", "video")


class Prompts:
    def __init__(
        self, settings: Settings, facts: workers.ModelFacts, tokenizer: Tokenizer, template: ChatTemplate | None
    ) -> None:
        self._settings = settings
        self._facts = facts
        self._tokenizer = tokenizer
        markers = {kind: getattr(facts, f"{kind}_marker") for kind in _KINDS if facts.HasField(f"{kind}_marker")}
        self._marker_tokens = set(markers.values())
        self._markers = {kind: tokenizer.name(token) for kind, token in markers.items()}
        self._kinds = {marker: kind for kind, marker in self._markers.items()}
        self._any_marker = re.compile(f"({'|'.join(map(re.escape, self._kinds))})")
        # transformers' processors add the tokenizer's special tokens to a rendered chat; its tokenizers do not.
        self._chat_special = bool(markers)
        if template is None and facts.encoder_decoder:
            template, self._chat_special = ChatTemplate(TEXTS_ONLY, {}), True
        self._chats = ChatRenderer(template, tokenizer, markers) if template else None

    def render(self, chat: api.Chat) -> RenderedChat:
        if self._chats is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start the server with --chat-template.",
                "messages",
            )
        rendered = self._chats.render(chat)
        if rendered.images:
            self._check_places(rendered)
        if rendered.videos and self._facts.video_wrapper:
            marker = self._markers["video"]
            rendered.text = rendered.text.replace(
                marker.join(map(self._tokenizer.name, self._facts.video_wrapper)), marker
            )
        parse_object(chat.image_options_json, "mm_processor_kwargs")
        return rendered

    def _check_places(self, chat: RenderedChat) -> None:
        at_most(len(chat.videos), self._settings.max_videos, "messages", "videos (--max-videos)")
        at_most(len(chat.images) - len(chat.videos), self._settings.max_images, "messages", "images (--max-images)")
        given = ["video" if index in chat.videos else "image" for index in range(len(chat.images))]
        placed = [self._kinds[marker] for marker in self._any_marker.findall(chat.text)]
        for kind in _KINDS:
            if placed.count(kind) != given.count(kind):
                raise InvalidRequestError(
                    f"The chat template placed {placed.count(kind)} of the {given.count(kind)} {kind}s. "
                    "Put them in user messages.",
                    "messages",
                )
        if placed != given:
            raise InvalidRequestError("The chat template changed the order of the images and videos.", "messages")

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
        # Plain text at an image's edge merges with the text beside it, so it goes in as text. Such are Gemma's blank
        # lines, and the time that opens a video in Qwen3-VL.
        first, *rest = self._any_marker.split(text)
        pieces, cores = [first], []
        for layout, marker, following in zip(layouts, rest[::2], rest[1::2], strict=True):
            before, core, after = self._split_edges(layout)
            pieces += [before, marker, after, following]
            cores.append(core)
        most = max(limit, self._facts.max_model_len)
        tokens = self._tokenizer.encode("".join(pieces), most, special=special, escaped=True, field="messages")

        done = 0
        places = (place for place, token in enumerate(tokens) if token in self._marker_tokens)
        for layout, core, place in zip(layouts, cores, places, strict=False):
            prompt.tokens.extend(tokens[done:place])
            image = prompt.images.add()
            image.CopyFrom(layout)
            image.ClearField("tokens")
            moved = layout.tokens[:].index(core[0])
            image.frame_starts[:] = [start - moved for start in layout.frame_starts]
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

    def _split_edges(self, layout: workers.ImageLayout) -> tuple[str, list[int], str]:
        """The plain text before an image's own tokens, those tokens, and the plain text after them."""
        pieces, tokens = self._tokenizer.vocabulary.pieces, layout.tokens[:]
        own = {layout.placeholder, *self._marker_tokens, *self._tokenizer.added}
        solid = [place for place, token in enumerate(tokens) if token in own and not pieces[token].isspace()]
        start, end = solid[0], solid[-1] + 1
        before, after = (b"".join(pieces[token] for token in edge).decode() for edge in (tokens[:start], tokens[end:]))
        return before, tokens[start:end], after
