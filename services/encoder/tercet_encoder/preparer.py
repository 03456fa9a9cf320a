"""From an image file to a tower's input and the image's place in a prompt. Runs in a helper process."""

import hashlib
import json
from pathlib import Path

from tercet_common.errors import InvalidRequestError
from tercet_core.models.family import VisionFamily, family_of
from tercet_core.models.vision import Picture
from tercet_encoder.images import decode_image
from tercet_proto import workers_pb2 as pb


class Preparer:
    def __init__(self, folder: Path, max_pixels: int) -> None:
        family = family_of(folder)
        assert isinstance(family, VisionFamily)
        self._family = family
        self._processor = family.processor(folder)
        self._max_pixels = max_pixels

    def __call__(self, data: bytes, low_detail: bool, options_json: str, salt: str) -> tuple[bytes, Picture]:
        """Returns a serialized ImageLayout, and the picture."""
        image = decode_image(data, self._max_pixels)
        try:
            picture = self._family.prepare(self._processor, image, low_detail, json.loads(options_json or "{}"))
        except ValueError as error:
            raise InvalidRequestError(f"The model cannot take a {image.width}x{image.height} image: {error}") from None
        tokens = self._processor.tokenizer.encode(picture.text, add_special_tokens=False)
        digest = hashlib.sha256(repr((salt, picture.text, picture.grid, picture.pixels.shape)).encode())
        digest.update(picture.pixels.tobytes())
        embeddings = tokens.count(self._family.placeholder)
        layout = pb.ImageLayout(hash=digest.digest(), tokens=tokens, embeddings=embeddings, grid=picture.grid)
        return layout.SerializeToString(), picture
