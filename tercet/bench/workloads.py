"""The workloads, and the requests that they are made of."""

import base64
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tercet.bench.articles import article

SERVED_NAME = "bench"
SIZES = ("prompt", "output", "clients", "requests", "beams", "samples", "images", "side")
_NOTES_SCHEMA = {
    "type": "object",
    "properties": {"notes": {"type": "array", "items": {"type": "string"}, "minItems": 64}},
    "required": ["notes"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    prompt: int  # tokens
    output: int  # tokens a sequence
    clients: int
    requests: int
    common: int = 0  # further tokens, with which every prompt starts
    beams: int = 1
    samples: int = 1
    images: int = 0
    side: int = 0  # pixels
    one_tile: bool = False  # SmolVLM otherwise cuts each image into 17
    guided: bool = False
    summary: bool = False  # of an article, by an encoder-decoder; only the best beam is returned
    beside: "Workload | None" = None  # load that runs meanwhile

    @property
    def most_images(self) -> int:
        return max(self.images, self.beside.images if self.beside else 0)

    @property
    def plain_beams(self) -> bool:
        """Whether the libraries can run it."""
        return self.beams > 1 and not self.images and not self.guided

    @property
    def headline(self) -> str:
        """The figure that servers are compared by."""
        if self.beside:
            return "gap_p99_ms"
        if self.output == 1:
            return "latency_p50_ms"
        return "requests_per_s" if self.beams > 1 or self.samples > 1 or self.images else "tokens_per_s"


SCALES = {
    "gpu": {
        "single": Workload(128, 256, 1, 3),
        "batch": Workload(1024, 256, 128, 256),
        "prefill": Workload(8192, 1, 1, 5),
        "free": Workload(128, 128, 128, 256),
        "json": Workload(128, 128, 128, 256, guided=True),
        "common": Workload(64, 128, 128, 256, common=4096),
        "samples16": Workload(4096, 128, 8, 16, samples=16),
        "image": Workload(32, 64, 32, 96, images=1, side=1024),
        "mixed": Workload(128, 512, 16, 16, beside=Workload(32, 8, 2, 40, images=4, side=1024)),
        "beam4": Workload(1024, 64, 16, 32, beams=4),
        "beam4_json": Workload(1024, 64, 16, 32, beams=4, guided=True),
        "image_beam_json": Workload(32, 32, 8, 16, beams=4, images=1, side=1024, guided=True),
        "beam32": Workload(1024, 32, 4, 8, beams=32),
        "beam128": Workload(1024, 4, 4, 16, beams=128),
    },
    "cpu": {
        "single": Workload(128, 128, 1, 2),
        "batch": Workload(128, 64, 16, 16),
        "prefill": Workload(1024, 1, 1, 3),
        "free": Workload(64, 32, 8, 8),
        "json": Workload(64, 32, 8, 8, guided=True),
        "common": Workload(16, 32, 16, 16, common=1024),
        "samples16": Workload(512, 32, 1, 1, samples=16),
        "beam4": Workload(256, 32, 4, 4, beams=4),
        "beam4_json": Workload(256, 32, 4, 4, beams=4, guided=True),
        "beam16": Workload(256, 16, 2, 2, beams=16),
        "image": Workload(16, 32, 2, 4, images=1, side=512, one_tile=True),
        "mixed": Workload(64, 128, 2, 2, beside=Workload(16, 4, 1, 4, images=1, side=512, one_tile=True)),
        "image_beam_json": Workload(16, 32, 2, 2, beams=4, images=1, side=512, one_tile=True, guided=True),
        "summaries": Workload(290, 60, 16, 16, beams=4, summary=True),
    },
}
_SWEEPS = {
    "gpu": (Workload(1024, 16, 2, 4), (2, 4, 8, 16, 32, 64, 128, 256, 512)),
    "cpu": (Workload(256, 16, 1, 1), (2, 4, 8, 16, 32, 64)),
}


def choose(scale: str, names: Sequence[str], factors: Mapping[str, float]) -> dict[str, Workload]:
    """`widthN` is the sweep's workload with N beams, `sweep` is a range of them, and `all` is the scale's own list."""
    swept, widths = _SWEEPS[scale]
    groups = {"all": list(SCALES[scale]), "sweep": [f"width{width}" for width in widths]}
    chosen = {}
    for name in (name for given in names or ["all"] for name in groups.get(given, [given])):
        if width := re.fullmatch(r"width(\d+)", name):
            work = replace(swept, beams=int(width[1]))
        elif name in SCALES[scale]:
            work = SCALES[scale][name]
        else:
            raise ValueError(f"There is no workload {name}. Use all, sweep, widthN or: {', '.join(SCALES[scale])}.")
        label = " ".join([name, *(f"{size}x{factor:g}" for size, factor in factors.items())])
        chosen[label] = _scaled(work, factors)
    return chosen


def _scaled(work: Workload, factors: Mapping[str, float]) -> Workload:
    sizes: dict[str, Any] = {size: getattr(work, size) for size in SIZES}
    for size, factor in factors.items():
        if sizes[size] > (size in ("beams", "samples", "output")):  # a workload keeps its kind
            sizes[size] = max(1, round(sizes[size] * factor))
    sizes["requests"] = max(sizes["requests"], sizes["clients"])
    return replace(work, **sizes)


class Request(NamedTuple):
    path: str
    body: bytes


def make_requests(work: Workload | None, rng: np.random.Generator, model: str = SERVED_NAME) -> list[Request]:
    """Every prompt and image is new but for its `common` start, so that no cache answers for the server."""
    return [_request(work, rng, model) for _ in range(work.requests)] if work else []


def _request(work: Workload, rng: np.random.Generator, model: str) -> Request:
    body: dict[str, Any] = {"model": model, "max_tokens": work.output, "ignore_eos": not work.guided}
    if work.beams > 1:
        body |= {"use_beam_search": True, "n": work.beams, "temperature": 0}
    else:
        body |= {"n": work.samples, "temperature": 1.0, "stream": True, "stream_options": {"include_usage": True}}
    if work.guided:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "notes", "schema": _NOTES_SCHEMA}}
    if work.summary:  # the checkpoint forces the last token to be the end token
        body |= {"prompt": article(work.prompt, rng), "best_of": work.beams, "n": 1, "ignore_eos": False}
        return Request("/v1/completions", json.dumps(body | {"min_tokens": work.output - 1}).encode())
    if not work.images:
        body["prompt"] = [*range(1000, 1000 + work.common), *rng.integers(1000, 30000, work.prompt).tolist()]
        return Request("/v1/completions", json.dumps(body).encode())
    if work.one_tile:
        body["mm_processor_kwargs"] = {"do_image_splitting": False}
    images = [{"type": "image_url", "image_url": {"url": _image_url(rng, work.side)}} for _ in range(work.images)]
    body["messages"] = [{"role": "user", "content": [*images, {"type": "text", "text": " describe" * work.prompt}]}]
    return Request("/v1/chat/completions", json.dumps(body).encode())


def _image_url(rng: np.random.Generator, side: int) -> str:
    coarse = Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8))
    jpeg = io.BytesIO()
    coarse.resize((side, side), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
