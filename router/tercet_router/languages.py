"""A request's `src_lang` and `tgt_lang`, for a model whose tokenizer has language codes.

mBART-50 opens a text with its code, so the target's is forced as the first token. The earlier mBART closes a text with
its code, and its output grows from the target's.
"""

from typing import Any

from tercet_common.errors import InvalidRequestError
from tercet_proto import inference_pb2 as api
from tercet_proto import workers_pb2 as workers


class Languages:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        """`tokenizer` is transformers'. Its own `src_lang` stays as it is, since all requests share it."""
        codes: dict[str, int] = getattr(tokenizer, "lang_code_to_id", {})
        self._tokens = {code: token for code, token in codes.items() if token < vocabulary}
        self._code_first = bool(self._tokens and tokenizer.prefix_tokens)

    def apply(self, request: api.GenerateRequest, job: workers.Job) -> None:
        """The job has its prompt. If special tokens were added, one is the code of the checkpoint's source language."""
        if request.HasField("src_lang"):
            source = self._token(request.src_lang, "src_lang")
            tokens, place = job.prompt.tokens, 0 if self._code_first else -1
            if request.HasField("prompt_tokens") or not tokens or tokens[place] not in self._tokens.values():
                raise InvalidRequestError(
                    "src_lang needs a text prompt and add_special_tokens. Otherwise, put the code in the prompt.",
                    "src_lang",
                )
            tokens[place] = source
        if request.HasField("tgt_lang"):
            target = self._token(request.tgt_lang, "tgt_lang")
            if not self._code_first:
                job.start_token = target
            elif request.penalties.HasField("forced_first_token"):
                raise InvalidRequestError("tgt_lang forces the first token; leave out forced_bos_token_id.", "tgt_lang")
            else:
                job.penalties.forced_first_token = target

    def _token(self, code: str, field: str) -> int:
        if not self._tokens:
            raise InvalidRequestError(f"{field} is for a model with language codes, such as mBART.", field)
        if code not in self._tokens:
            known = ", ".join(sorted(self._tokens))
            raise InvalidRequestError(f"{field} is {code[:20]!r}, but the model's languages are {known}.", field)
        return self._tokens[code]
