"""Image files for tests, as bytes."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

PHOTO = (Path(__file__).parents[2] / "examples" / "cat.jpg").read_bytes()


def picture(seed, width=64, height=48):
    """A PNG of smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    kind = Image.open(io.BytesIO(data)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
