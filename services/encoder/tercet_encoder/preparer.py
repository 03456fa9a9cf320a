"""From an image or video file to a tower's input and its place in a prompt. Runs in a helper process."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers.image_processing_utils  # noqa: F401 - the slow part of every processor, shared by way of the fork

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_core.models.family import VisionFamily, family_of
from tercet_core.models.video import Clip, VideoFamily, VideoRoom
from tercet_core.models.vision import Picture
from tercet_encoder.images import decode_image
from tercet_encoder.videos import VideoFile
from tercet_proto import workers_pb2 as pb

_VIDEO_TOKENS = 16384


class Preparer:
    def __init__(self, folder: Path, settings: Settings) -> None:
        family = family_of(folder)
        assert isinstance(family, VisionFamily)
        self._family = family
        self._processor = family.processor(folder)
        family.blank(self._processor)  # so that the slow imports come before a request, and not in every helper
        self._settings = settings
        tokens = settings.max_video_tokens or min((settings.max_model_len or family.context) // 2, _VIDEO_TOKENS)
        self._room = VideoRoom(settings.max_video_frames, tokens)

    def __call__(
        self, data: bytes, is_video: bool, low_detail: bool, options_json: str, salt: str
    ) -> tuple[bytes, Picture]:
        """Returns a serialized ImageLayout, and the picture."""
        prepare = self._video if is_video else self._image
        picture, placeholder = prepare(data, low_detail, json.loads(options_json or "{}"))
        tokens = self._processor.tokenizer.encode(picture.text, add_special_tokens=False)
        places = np.flatnonzero(np.equal(tokens, placeholder))
        layout = pb.ImageLayout(tokens=tokens, embeddings=len(places), grid=picture.grid, placeholder=placeholder)
        if isinstance(picture, Clip) and picture.frame_times:
            layout.frame_times.extend(picture.frame_times)
        elif isinstance(picture, Clip):
            layout.frame_starts.extend(places[:: len(places) // picture.grid[0]].tolist())
        digest = hashlib.sha256(repr((salt, layout.SerializeToString(), picture.pixels.shape)).encode())
        digest.update(np.ascontiguousarray(picture.pixels).data)
        layout.hash = digest.digest()
        return layout.SerializeToString(), picture

    def _image(self, data: bytes, low_detail: bool, options: dict[str, Any]) -> tuple[Picture, int]:
        image = decode_image(data, self._settings.max_image_pixels)
        try:
            return self._family.prepare(self._processor, image, low_detail, options), self._family.placeholder
        except ValueError as error:
            raise InvalidRequestError(f"The model cannot take a {image.width}x{image.height} image: {error}") from None

    def _video(self, data: bytes, low_detail: bool, options: dict[str, Any]) -> tuple[Picture, int]:
        family = self._family
        assert isinstance(family, VideoFamily)
        video = VideoFile(data, self._settings.max_image_pixels, self._settings.max_video_pixels)
        try:
            return family.prepare_video(self._processor, video, self._room, low_detail, options), family.video_marker
        except ValueError as error:
            raise InvalidRequestError(f"The model cannot take a {video.width}x{video.height} video: {error}") from None
