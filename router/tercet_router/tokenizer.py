"""Text to tokens, with work that is bounded by the context length, and with a way to keep control tokens as text."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import tokenizers

from tercet_common.errors import InvalidRequestError, StartError
from tercet_common.vocabulary import Vocabulary, load_tokenizer

# Unicode noncharacters, which are set aside for such internal use. Put inside a control token, either keeps it from
# being matched, and is then dropped: the first without a trace, the second leaving a word boundary.
SOFT, HARD = "\ufdd0", "\ufdd1"
# Tokenizing a part of a text may differ from tokenizing all of it by a few tokens at the cut.
_SLACK = 64

Keep = Literal["start", "end"]


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        """`pretrained` is a transformers tokenizer."""
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self.added: dict[int, str] = {
            token: entry.content for token, entry in self._backend.get_added_tokens_decoder().items()
        }

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        try:
            return cls(load_tokenizer(folder))
        except (OSError, ValueError, AttributeError) as error:
            raise StartError(f"The tokenizer in {folder} cannot be loaded: {error}") from error

    def name(self, token: int) -> str:
        return self.added.get(token) or self._backend.id_to_token(token)

    def marked(self, control: str, token: int) -> str:
        """The text of a token, with a mark that makes `encode(..., escaped=True)` spell it out."""
        soft = control[0] + SOFT + control[1:]
        # Some tokenizers look for control tokens again after normalizing, or have them as words.
        found = token in self._escaping.encode(soft, add_special_tokens=False).ids
        return soft.replace(SOFT, HARD) if found else soft

    @functools.cached_property
    def _escaping(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        drop = tokenizers.normalizers.Replace(SOFT, "")
        split = tokenizers.pre_tokenizers.Split(HARD, "removed")
        backend.normalizer = tokenizers.normalizers.Sequence([drop, *_steps(backend.normalizer)])
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, *_steps(backend.pre_tokenizer)])
        return backend

    def encode(
        self, text: str, limit: int, *, special: bool, escaped: bool = False, keep: Keep | None = None, field: str
    ) -> list[int]:
        """At most `limit` tokens. A longer text is cut down to its start or end, or refused if `keep` is None."""
        backend = self._escaping if escaped and (SOFT in text or HARD in text) else self._backend
        size = 6 * (limit + _SLACK)
        while True:
            part = text[-size:] if keep == "end" else text[:size]
            if len(part) < 4096:
                encoding = backend.encode(part, add_special_tokens=False)
            else:  # Only the batch forms let go of the GIL.
                (encoding,) = backend.encode_batch_fast([part], add_special_tokens=False)
            if size >= len(text) or len(encoding) > limit + _SLACK:
                break
            size *= 2
        extra = backend.num_special_tokens_to_add(False) if special else 0
        if len(encoding) + extra > limit:
            if keep is None:
                raise too_long(len(encoding) + extra, limit, field, exact=size >= len(text))
            if limit <= extra:
                raise InvalidRequestError(
                    f"truncate_prompt_tokens must be more than the {extra} start and end tokens.",
                    "truncate_prompt_tokens",
                )
            encoding.truncate(limit - extra, direction="left" if keep == "end" else "right")
        return backend.post_process(encoding).ids if extra else encoding.ids

    def spellings(self, word: str) -> list[list[int]]:
        """The tokens of a word at the start of a text, and after a space."""
        forms = (self._backend.encode(text, add_special_tokens=False).ids for text in (word, " " + word.lstrip(" ")))
        return [list(form) for form in dict.fromkeys(tuple(form) for form in forms) if form]

    def decode(self, tokens: Iterable[int], skip_special: bool = False) -> str:
        pieces = self.vocabulary.spelling(skip_special)
        text = b"".join([pieces[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.leading_space else text


def too_long(length: int, limit: int, field: str, exact: bool = True) -> InvalidRequestError:
    return InvalidRequestError(
        f"The prompt has {'' if exact else 'over '}{length} tokens, but the maximum context length is {limit} tokens. "
        "Shorten it, or set truncate_prompt_tokens.",
        field,
    )


def _steps(step: Any) -> list[Any]:
    return [] if step is None else [step]
