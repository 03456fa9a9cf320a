from tercet_proto import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Orders(_message.Message):
    __slots__ = ("peers", "lost_peers", "signals")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    LOST_PEERS_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    lost_peers: _containers.RepeatedScalarFieldContainer[str]
    signals: _containers.RepeatedCompositeFieldContainer[Signal]
    def __init__(self, peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., lost_peers: _Optional[_Iterable[str]] = ..., signals: _Optional[_Iterable[_Union[Signal, _Mapping]]] = ...) -> None: ...

class Reports(_message.Message):
    __slots__ = ("card", "status", "signals", "tokens", "publish_status")
    CARD_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_STATUS_FIELD_NUMBER: _ClassVar[int]
    card: Card
    status: _inference_pb2.WorkerStatus
    signals: _containers.RepeatedCompositeFieldContainer[Signal]
    tokens: _containers.RepeatedCompositeFieldContainer[Tokens]
    publish_status: bool
    def __init__(self, card: _Optional[_Union[Card, _Mapping]] = ..., status: _Optional[_Union[_inference_pb2.WorkerStatus, _Mapping]] = ..., signals: _Optional[_Iterable[_Union[Signal, _Mapping]]] = ..., tokens: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ..., publish_status: _Optional[bool] = ...) -> None: ...

class Card(_message.Message):
    __slots__ = ("peer", "fingerprint", "model", "page_tokens", "kv_tokens", "embedding_tokens", "state_pages")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PEER_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    peer: Peer
    fingerprint: _containers.ScalarMap[str, str]
    model: ModelFacts
    page_tokens: int
    kv_tokens: int
    embedding_tokens: int
    state_pages: int
    def __init__(self, peer: _Optional[_Union[Peer, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., model: _Optional[_Union[ModelFacts, _Mapping]] = ..., page_tokens: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., embedding_tokens: _Optional[int] = ..., state_pages: _Optional[int] = ...) -> None: ...

class ModelFacts(_message.Message):
    __slots__ = ("max_model_len", "vocabulary", "eos_tokens", "image_marker", "generation_config_json", "encoder_decoder", "video_marker", "video_wrapper", "start_token")
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_MARKER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    ENCODER_DECODER_FIELD_NUMBER: _ClassVar[int]
    VIDEO_MARKER_FIELD_NUMBER: _ClassVar[int]
    VIDEO_WRAPPER_FIELD_NUMBER: _ClassVar[int]
    START_TOKEN_FIELD_NUMBER: _ClassVar[int]
    max_model_len: int
    vocabulary: int
    eos_tokens: _containers.RepeatedScalarFieldContainer[int]
    image_marker: int
    generation_config_json: str
    encoder_decoder: bool
    video_marker: int
    video_wrapper: _containers.RepeatedScalarFieldContainer[int]
    start_token: int
    def __init__(self, max_model_len: _Optional[int] = ..., vocabulary: _Optional[int] = ..., eos_tokens: _Optional[_Iterable[int]] = ..., image_marker: _Optional[int] = ..., generation_config_json: _Optional[str] = ..., encoder_decoder: _Optional[bool] = ..., video_marker: _Optional[int] = ..., video_wrapper: _Optional[_Iterable[int]] = ..., start_token: _Optional[int] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "ranks", "embeddings", "stamps")
    ID_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    id: str
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    embeddings: Region
    stamps: Region
    def __init__(self, id: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., embeddings: _Optional[_Union[Region, _Mapping]] = ..., stamps: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("agent", "nixl_metadata", "kv", "first_head", "heads")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    NIXL_METADATA_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    agent: str
    nixl_metadata: bytes
    kv: Region
    first_head: int
    heads: int
    def __init__(self, agent: _Optional[str] = ..., nixl_metadata: _Optional[bytes] = ..., kv: _Optional[_Union[Region, _Mapping]] = ..., first_head: _Optional[int] = ..., heads: _Optional[int] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("address", "gpu")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    address: int
    gpu: int
    def __init__(self, address: _Optional[int] = ..., gpu: _Optional[int] = ...) -> None: ...

class Signal(_message.Message):
    __slots__ = ("attempt", "sender", "receiver", "describe", "described", "job", "accepted", "prefill", "embed", "kv_offer", "embedding_offer", "release", "prompt_scores", "failed", "end", "mark", "request_id")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    KV_OFFER_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_OFFER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    sender: str
    receiver: str
    describe: Describe
    described: Described
    job: Job
    accepted: Accepted
    prefill: Prefill
    embed: Embed
    kv_offer: Offer
    embedding_offer: Offer
    release: Release
    prompt_scores: PromptScores
    failed: Failed
    end: End
    mark: Mark
    request_id: str
    def __init__(self, attempt: _Optional[int] = ..., sender: _Optional[str] = ..., receiver: _Optional[str] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., described: _Optional[_Union[Described, _Mapping]] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., accepted: _Optional[_Union[Accepted, _Mapping]] = ..., prefill: _Optional[_Union[Prefill, _Mapping]] = ..., embed: _Optional[_Union[Embed, _Mapping]] = ..., kv_offer: _Optional[_Union[Offer, _Mapping]] = ..., embedding_offer: _Optional[_Union[Offer, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., prompt_scores: _Optional[_Union[PromptScores, _Mapping]] = ..., failed: _Optional[_Union[Failed, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("event", "count", "seconds")
    class Event(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ENCODE_ASKED: _ClassVar[Mark.Event]
        EMBEDDINGS_CACHED: _ClassVar[Mark.Event]
        ENCODED: _ClassVar[Mark.Event]
        PREFILL_BEGUN: _ClassVar[Mark.Event]
        PREFILLED: _ClassVar[Mark.Event]
        EMBEDDINGS_READ: _ClassVar[Mark.Event]
        PAGES_READ: _ClassVar[Mark.Event]
        PROMPT_READ: _ClassVar[Mark.Event]
    ENCODE_ASKED: Mark.Event
    EMBEDDINGS_CACHED: Mark.Event
    ENCODED: Mark.Event
    PREFILL_BEGUN: Mark.Event
    PREFILLED: Mark.Event
    EMBEDDINGS_READ: Mark.Event
    PAGES_READ: Mark.Event
    PROMPT_READ: Mark.Event
    EVENT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    event: Mark.Event
    count: int
    seconds: float
    def __init__(self, event: _Optional[_Union[Mark.Event, str]] = ..., count: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ("images", "options_json", "cache_salt", "priority", "videos")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    VIDEOS_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Image]
    options_json: str
    cache_salt: str
    priority: int
    videos: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, images: _Optional[_Iterable[_Union[_inference_pb2.Image, _Mapping]]] = ..., options_json: _Optional[str] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ..., videos: _Optional[_Iterable[int]] = ...) -> None: ...

class Described(_message.Message):
    __slots__ = ("images",)
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedCompositeFieldContainer[ImageLayout]
    def __init__(self, images: _Optional[_Iterable[_Union[ImageLayout, _Mapping]]] = ...) -> None: ...

class ImageLayout(_message.Message):
    __slots__ = ("hash", "tokens", "embeddings", "grid", "start", "end", "placeholder", "frame_times", "frame_starts")
    HASH_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    FRAME_TIMES_FIELD_NUMBER: _ClassVar[int]
    FRAME_STARTS_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    tokens: _containers.RepeatedScalarFieldContainer[int]
    embeddings: int
    grid: _containers.RepeatedScalarFieldContainer[int]
    start: int
    end: int
    placeholder: int
    frame_times: _containers.RepeatedScalarFieldContainer[int]
    frame_starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hash: _Optional[bytes] = ..., tokens: _Optional[_Iterable[int]] = ..., embeddings: _Optional[int] = ..., grid: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., placeholder: _Optional[int] = ..., frame_times: _Optional[_Iterable[int]] = ..., frame_starts: _Optional[_Iterable[int]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("tokens", "images", "cache_salt", "logprobs", "priority", "arrival", "long_rope")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    LONG_ROPE_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[ImageLayout]
    cache_salt: str
    logprobs: int
    priority: int
    arrival: float
    long_rope: bool
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[ImageLayout, _Mapping]]] = ..., cache_salt: _Optional[str] = ..., logprobs: _Optional[int] = ..., priority: _Optional[int] = ..., arrival: _Optional[float] = ..., long_rope: _Optional[bool] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("request_id", "prompt", "encoder", "prefill", "max_tokens", "n", "sampling", "beams", "penalties", "stops", "grammar", "logits_processors", "logprobs", "skip_special_tokens", "forced", "resumed", "stream", "score_length_penalty", "start_token", "so_far")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    PENALTIES_FIELD_NUMBER: _ClassVar[int]
    STOPS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    LOGITS_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FORCED_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SCORE_LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    START_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SO_FAR_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt: Prompt
    encoder: str
    prefill: str
    max_tokens: int
    n: int
    sampling: _inference_pb2.Sampling
    beams: _inference_pb2.Beams
    penalties: _inference_pb2.Penalties
    stops: _inference_pb2.Stops
    grammar: _inference_pb2.Grammar
    logits_processors: _containers.RepeatedScalarFieldContainer[str]
    logprobs: int
    skip_special_tokens: bool
    forced: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenIds]
    resumed: int
    stream: bool
    score_length_penalty: float
    start_token: int
    so_far: _containers.RepeatedCompositeFieldContainer[Tokens]
    def __init__(self, request_id: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., encoder: _Optional[str] = ..., prefill: _Optional[str] = ..., max_tokens: _Optional[int] = ..., n: _Optional[int] = ..., sampling: _Optional[_Union[_inference_pb2.Sampling, _Mapping]] = ..., beams: _Optional[_Union[_inference_pb2.Beams, _Mapping]] = ..., penalties: _Optional[_Union[_inference_pb2.Penalties, _Mapping]] = ..., stops: _Optional[_Union[_inference_pb2.Stops, _Mapping]] = ..., grammar: _Optional[_Union[_inference_pb2.Grammar, _Mapping]] = ..., logits_processors: _Optional[_Iterable[str]] = ..., logprobs: _Optional[int] = ..., skip_special_tokens: _Optional[bool] = ..., forced: _Optional[_Iterable[_Union[_inference_pb2.TokenIds, _Mapping]]] = ..., resumed: _Optional[int] = ..., stream: _Optional[bool] = ..., score_length_penalty: _Optional[float] = ..., start_token: _Optional[int] = ..., so_far: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Prefill(_message.Message):
    __slots__ = ("prompt", "encoder", "pages_present", "pages")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    PAGES_PRESENT_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    encoder: str
    pages_present: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., encoder: _Optional[str] = ..., pages_present: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Embed(_message.Message):
    __slots__ = ("images", "source", "priority")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedScalarFieldContainer[int]
    source: ImageLayout
    priority: int
    def __init__(self, images: _Optional[_Iterable[int]] = ..., source: _Optional[_Union[ImageLayout, _Mapping]] = ..., priority: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("pages", "index", "lease", "handoff")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    index: int
    lease: Lease
    handoff: Handoff
    def __init__(self, pages: _Optional[_Iterable[int]] = ..., index: _Optional[int] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., handoff: _Optional[_Union[Handoff, _Mapping]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("slot", "stamp")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    slot: int
    stamp: int
    def __init__(self, slot: _Optional[int] = ..., stamp: _Optional[int] = ...) -> None: ...

class Handoff(_message.Message):
    __slots__ = ("next_position", "cached_tokens")
    NEXT_POSITION_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    next_position: int
    cached_tokens: int
    def __init__(self, next_position: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class PromptScores(_message.Message):
    __slots__ = ("logprobs",)
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Logprob]
    def __init__(self, logprobs: _Optional[_Iterable[_Union[_inference_pb2.Logprob, _Mapping]]] = ...) -> None: ...

class Failed(_message.Message):
    __slots__ = ("cause", "message", "field", "so_far")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Failed.Cause]
        INVALID: _ClassVar[Failed.Cause]
        PREEMPTED: _ClassVar[Failed.Cause]
        LOST: _ClassVar[Failed.Cause]
        OUTGROWN: _ClassVar[Failed.Cause]
    INTERNAL: Failed.Cause
    INVALID: Failed.Cause
    PREEMPTED: Failed.Cause
    LOST: Failed.Cause
    OUTGROWN: Failed.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    SO_FAR_FIELD_NUMBER: _ClassVar[int]
    cause: Failed.Cause
    message: str
    field: str
    so_far: _containers.RepeatedCompositeFieldContainer[Tokens]
    def __init__(self, cause: _Optional[_Union[Failed.Cause, str]] = ..., message: _Optional[str] = ..., field: _Optional[str] = ..., so_far: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("attempt", "choice", "tokens", "logprobs", "finish_reason", "score", "last", "cached_tokens")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    choice: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Logprob]
    finish_reason: _inference_pb2.FinishReason
    score: float
    last: bool
    cached_tokens: int
    def __init__(self, attempt: _Optional[int] = ..., choice: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_inference_pb2.Logprob, _Mapping]]] = ..., finish_reason: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., score: _Optional[float] = ..., last: _Optional[bool] = ..., cached_tokens: _Optional[int] = ...) -> None: ...
