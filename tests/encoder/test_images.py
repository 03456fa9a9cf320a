"""Image files give the picture that a person sees, or an error that names the cause."""

import contextlib
import random

import numpy as np
import pytest

from tercet_common.errors import InvalidRequestError
from tercet_encoder.images import decode_image
from tests.support.image_files import COLOURS, claiming, image_files, save

LIMIT = 1_000_000


@pytest.mark.parametrize("name", image_files())
def test_a_file_gives_the_picture_that_a_viewer_shows(name):
    data, seen, exact = image_files()[name]
    image = decode_image(data, LIMIT)
    assert (image.mode, image.size) == ("RGB", seen.shape[1::-1])
    assert np.abs(np.array(image, int) - seen).mean() <= (0 if exact else 5)
    assert not image.getexif(), "A processor would turn it again."


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"])
def test_a_truncated_or_oversized_file_is_refused(kind):
    data = save(COLOURS, kind)
    with pytest.raises(InvalidRequestError, match="damaged"):
        decode_image(data[: len(data) * 3 // 4], LIMIT)
    with pytest.raises(InvalidRequestError, match="64x48 pixels"):
        decode_image(data, 64 * 48 - 1)


def test_the_pixel_limit_is_judged_by_the_header():
    with pytest.raises(InvalidRequestError, match=r"100000x100000 pixels.*--max-image-pixels"):
        decode_image(claiming(100_000, 100_000), LIMIT)


@pytest.mark.parametrize("data", [b"<svg/>", save(COLOURS, "EPS"), save(COLOURS, "PDF")], ids=["SVG", "EPS", "PDF"])
def test_other_formats_are_refused_with_the_list_of_those_that_work(data):
    with pytest.raises(InvalidRequestError, match="JPEG, PNG"):
        decode_image(data, LIMIT)


def test_a_corrupted_file_gives_a_picture_or_a_refusal():
    draw = random.Random(0)
    for data, _, _ in list(image_files().values()) * 10:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[draw.randrange(min(len(data), draw.choice([200, 10_000])))] = draw.randrange(256)
        with contextlib.suppress(InvalidRequestError):
            assert decode_image(bytes(damaged), LIMIT).mode == "RGB"
