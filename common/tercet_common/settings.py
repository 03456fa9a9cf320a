"""The one typed model of a cluster's settings. Flags and YAML keys are its field names."""

import ipaddress
import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, ValidationInfo, field_validator

MAX_WIDTH = 512
"""The most rows that one request can grow: beams, or choices."""
MAX_RANKS = 16
INTERNAL_PORTS = 200
_GRPC_SECONDS = 1_000_000  # gRPC's options are 32-bit counts of milliseconds


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(description="A Hugging Face name or a folder.")
    revision: str | None = Field(
        None, min_length=1, description="A commit, tag or branch of a Hugging Face model. Default: main."
    )
    served_model_name: str | None = Field(None, min_length=1, description="The name that clients use. Default: MODEL.")
    workers: str | None = Field(
        None, description="Such as epd, e,pd or e,2p,4d. Default: epd on one device, a split on several."
    )
    tensor_parallel: int = Field(
        1, ge=1, le=MAX_RANKS, description="The GPUs of a worker that prefills or decodes. In SPEC, p:2 overrides it."
    )

    host: str = Field("127.0.0.1", description="The address that HTTP and gRPC listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 takes a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="The gRPC port; 0 takes a free one.")
    api_key: str | None = Field(None, min_length=1, repr=False, description="A bearer token for HTTP and gRPC.")
    tls_cert: str | None = Field(None, description="A PEM certificate chain for HTTP and gRPC.")
    tls_key: str | None = Field(None, description="Its PEM private key.")
    cors_origin: list[str] = Field([], description="A web origin whose pages may call the HTTP API; * is any.")
    image_network: list[IPvAnyNetwork] = Field(
        [], description="A non-public network, such as 10.0.0.0/8, that image URLs may point into."
    )
    image_folder: str | None = Field(
        None, min_length=1, description="A folder whose files may be named by file:// image URLs."
    )

    ray_address: str | None = Field(
        None, pattern=r"^\S+:\d{1,5}$", description="HOST:PORT of `tercet head`, or of another Ray cluster's head."
    )
    ray_port: int = Field(6379, ge=1, le=65535, description="The port that `tercet head` listens on.")
    node_address: str | None = Field(
        None, description="The IP address at which other hosts reach this one. Default: the one that leads to the head."
    )
    internal_ports: int | None = Field(
        None,
        ge=1024,
        le=65536 - INTERNAL_PORTS,
        description=f"The first of {INTERNAL_PORTS} ports for Ray, workers and NIXL. Default: any free ones.",
    )
    probe_port: int | None = Field(
        None, ge=1, le=65535, description="An HTTP port for /started, /ready, /live and a router's /metrics."
    )
    cluster_name: str | None = Field(
        None, min_length=1, description="Only services of the same name work together. Default: the model's name."
    )

    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto is bfloat16 on a GPU and float32 on a CPU."
    )
    quantization: Literal["fp8"] | None = Field(
        None, description="Keep the language model's projections as 8-bit floats. It changes the answers."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="auto is the model's dtype. fp8 holds twice the tokens, and changes the answers."
    )
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy fills the weights with random numbers.")
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its output. Default: the model's."
    )
    prefill_chunk: int | None = Field(
        None, ge=1, description="The most prompt tokens in one step. Default: by device and by what else is running."
    )
    kv_cache_tokens: int | None = Field(
        None, ge=64, description="The size of each worker's KV pool. Default: from free memory."
    )
    max_rows: int = Field(1024, ge=MAX_WIDTH, description="The most beams and choices in one decode step.")
    cuda_graphs: bool | None = Field(
        None, description="Replay steps from CUDA graphs. Default: on a GPU. On a CPU it runs the same padded step."
    )
    drafts: bool = Field(True, description="Try several tokens in a step where grammar or prompt suggest them.")
    prefix_cache: bool = Field(True, description="Reuse the KV pages and embeddings of earlier requests.")

    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file to use instead of the model's chat template."
    )
    generation_config: Literal["neutral", "model"] = Field(
        "neutral", description="model takes the defaults for sampling and beams from the checkpoint."
    )
    logits_processor: dict[str, str] = Field({}, description="NAME=module:attr; a request can then ask for NAME.")

    max_request_bytes: int = Field(64 << 20, ge=1024, description="The largest request.")
    max_images: int = Field(16, ge=0, description="The most images in a request.")
    max_image_pixels: int = Field(64_000_000, ge=1, description="The most pixels in an image.")
    max_videos: int = Field(4, ge=0, description="The most videos in a request.")
    max_video_pixels: int = Field(20_000_000_000, ge=1, description="The most pixels in all of a video's frames.")
    max_video_frames: int = Field(768, ge=2, description="The most frames that are taken from a video.")
    max_video_tokens: int | None = Field(
        None, ge=32, description="A video is scaled down to this many tokens. Default: half the context, up to 16384."
    )
    max_requests: int = Field(2048, ge=1, description="The most requests running or queued at a router.")
    grammar_timeout: float = Field(10, gt=0, description="Seconds that a grammar may take to compile.")
    lease_timeout: float = Field(60, gt=0, description="Seconds after which offered pages that nobody read are freed.")
    freeze_timeout: float = Field(
        30, gt=0, le=_GRPC_SECONDS, description="Seconds without progress after which a worker is replaced."
    )
    recovery_timeout: float = Field(180, gt=0, description="Seconds that a request waits for a worker to come back.")
    drain_timeout: float = Field(30, ge=0, description="Seconds that accepted requests get to finish after SIGTERM.")

    otlp_endpoint: str | None = Field(
        None,
        pattern=r"^https?://\S+$",
        description="An OTLP/HTTP collector that takes traces, such as http://collector:4318.",
    )
    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug adds a line for each request."
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_blank(cls, value: Any, about: ValidationInfo) -> Any:
        """An unset "$VARIABLE" leaves a blank. As a folder it would be the working one, and as a host every address.

        Only `model` may be blank, for the commands that need none. pydantic runs this after the three below.
        """
        entries = value if isinstance(value, list | tuple | dict) else [value]
        if about.field_name != "model" and any(isinstance(entry, str) and not entry.strip() for entry in entries):
            raise ValueError("it is empty. Give it a value, or leave it out")
        return value

    @field_validator("cors_origin", "image_network", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [entry.strip() for entry in value.split(",")] if isinstance(value, str) else value

    @field_validator("workers", mode="before")
    @classmethod
    def _as_spec(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("tls_cert", "tls_key", "image_folder", "chat_template", mode="before")
    @classmethod
    def _as_path(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        """A key that was read from a file often ends with a newline."""
        if key is not None and not ((key := key.strip()) and key.isascii() and key.isprintable()):
            raise ValueError("it travels in a header, so it must be one line of ASCII characters")
        return key

    @field_validator("ray_address")
    @classmethod
    def _is_a_heads_own_port(cls, address: str | None) -> str | None:
        if address and ("/" in address or not 0 < int(address.rpartition(":")[2]) < 65536):
            raise ValueError("give the head's HOST:PORT, such as 10.0.0.1:6379, and no ray:// or http:// address")
        return address

    @field_validator("node_address")
    @classmethod
    def _names_one_host(cls, address: str | None) -> str | None:
        if address is not None and ipaddress.ip_address(address).is_unspecified:
            raise ValueError(f"other hosts cannot reach this one at {address}")
        return address and str(ipaddress.ip_address(address))

    @property
    def name(self) -> str:
        return self.served_model_name or self.model
