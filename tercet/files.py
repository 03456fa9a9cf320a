"""The images and videos that the Python client is given, as the bytes of files."""

import io
import os
import urllib.request
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageOps

from tercet_common.errors import InvalidRequestError
from tercet_gateway.data_urls import decode_data_url, is_data_url
from tercet_gateway.parsing import refusal

Bytes = bytes | bytearray | memoryview
File = str | os.PathLike[str] | Bytes | IO[bytes]
"""A path, a URL, a file that is open for reading bytes, or its bytes."""


@dataclass(frozen=True)
class Video:
    """Marks a file in a message's content as a video."""

    source: File


Picture = Image.Image | File
Pictures = Picture | Iterable[Picture]
Videos = Video | File | Iterable[Video | File]

FETCH_SECONDS = 30
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def is_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike | Bytes) or hasattr(given, "read")


def several(given: Any) -> list[Any]:
    """Files, mappings and arrays can be iterated too, but not into images."""
    if isinstance(given, Iterable) and not (is_file(given) or isinstance(given, Mapping) or hasattr(given, "shape")):
        return list(given)
    return [] if given is None else [given]


def picture_bytes(picture: Picture, field: str) -> bytes:
    if not isinstance(picture, Image.Image):
        return file_bytes(picture, field, "a PIL image, ")
    upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
    if upright.mode in _PNG_MODES:
        upright.save(file, "PNG", compress_level=1)
    else:
        upright.save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def file_bytes(file: Any, field: str, also: str = "") -> bytes:
    """`field` is the argument that holds it, and `also` what else that takes."""
    if isinstance(file, Bytes):
        return bytes(file)
    if isinstance(file, str) and is_data_url(file):
        try:
            return decode_data_url(file)
        except InvalidRequestError as error:
            raise refusal(field, error.message) from None
    if isinstance(file, str) and file.startswith(("http://", "https://")):
        with urllib.request.urlopen(file, timeout=FETCH_SECONDS) as reply:
            return reply.read()
    if isinstance(file, str | os.PathLike):
        return Path(file).expanduser().read_bytes()
    if not is_file(file):
        raise refusal(field, f"give {also}a path, a URL, an open file or its bytes, not {type(file).__name__}.")
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise refusal(field, 'a file must be open for reading bytes, as by open(path, "rb").')
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)  # It may have just been written, or be in a conversation that was sent before.
    if not isinstance(data := file.read(), bytes):
        raise refusal(field, f"reading this {type(file).__name__} gives {type(data).__name__}, not bytes.")
    return data
