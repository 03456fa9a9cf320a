"""The fields that steer decoding. Every endpoint and the Python client take them under the same names."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from tercet_gateway.parsing import Count, Int32, Int64, Many, TokenId
from tercet_proto import inference_pb2 as pb

_EARLY_STOPPING = {False: pb.Beams.HEURISTIC, True: pb.Beams.WHEN_FULL, "never": pb.Beams.NEVER}
_CountOrMinusOne = Annotated[int, Field(ge=-1, lt=1 << 32)]


class Options(TypedDict, total=False):
    max_tokens: Count
    n: Count

    temperature: float
    top_p: float
    top_k: _CountOrMinusOne  # -1 is off, like 0
    min_p: float
    seed: Int64

    length_penalty: float
    early_stopping: bool | Literal["never"]

    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Annotated[dict[Int64, float], Field(fail_fast=True)]
    bad_words: Many[str]
    bad_words_ids: Many[Many[TokenId]]
    no_repeat_ngram_size: Count
    suppress_tokens: Many[TokenId]
    allowed_token_ids: Annotated[Many[TokenId], Field(min_length=1)]
    forced_bos_token_id: TokenId
    forced_eos_token_id: TokenId
    logits_processors: Many[str]

    stop: str | Many[str]
    stop_token_ids: Many[TokenId]
    ignore_eos: bool
    min_tokens: Count
    include_stop_str_in_output: bool

    src_lang: str
    tgt_lang: str
    prompt_logprobs: Count
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: _CountOrMinusOne  # -1 is as many as fit
    truncation_side: Literal["left", "right"]
    cache_salt: str
    priority: Int32
    timeout: Annotated[float, Field(gt=0, le=1e6)]  # seconds


def request_of(options: Options) -> pb.GenerateRequest:
    """A request without its input, its beams and its grammar. What is omitted stays unset."""
    get: Callable[..., Any] = options.get
    stop, cut, side = get("stop", []), get("truncate_prompt_tokens"), get("truncation_side")
    return pb.GenerateRequest(
        max_tokens=get("max_tokens"),
        n=get("n"),
        sampling=pb.Sampling(
            temperature=get("temperature"),
            top_p=get("top_p"),
            top_k=0 if get("top_k") == -1 else get("top_k"),
            min_p=get("min_p"),
            seed=get("seed"),
        ),
        penalties=pb.Penalties(
            repetition=get("repetition_penalty"),
            presence=get("presence_penalty"),
            frequency=get("frequency_penalty"),
            logit_bias=get("logit_bias"),
            bad_words=get("bad_words"),
            bad_sequences=[pb.TokenIds(ids=ids) for ids in get("bad_words_ids", [])],
            no_repeat_ngram_size=get("no_repeat_ngram_size"),
            suppress_tokens=get("suppress_tokens"),
            allowed_tokens=get("allowed_token_ids"),
            forced_first_token=get("forced_bos_token_id"),
            forced_last_token=get("forced_eos_token_id"),
        ),
        stops=pb.Stops(
            strings=[stop] if stop and isinstance(stop, str) else stop or None,
            tokens=get("stop_token_ids"),
            ignore_eos=get("ignore_eos"),
            min_tokens=get("min_tokens"),
            include_string=get("include_stop_str_in_output"),
        ),
        logits_processors=get("logits_processors"),
        src_lang=get("src_lang"),
        tgt_lang=get("tgt_lang"),
        prompt_logprobs=get("prompt_logprobs"),
        skip_special_tokens=get("skip_special_tokens"),
        add_special_tokens=get("add_special_tokens"),
        truncate_prompt_tokens=(1 << 32) - 1 if cut == -1 else cut,
        truncate_keeps_start=side and side == "right",
        cache_salt=get("cache_salt"),
        priority=get("priority"),
    )


def beams_of(options: Options, width: int | None) -> pb.Beams:
    early_stopping = _EARLY_STOPPING[options["early_stopping"]] if "early_stopping" in options else None
    return pb.Beams(width=width, length_penalty=options.get("length_penalty"), early_stopping=early_stopping)
