"""From the bytes of an image file to the picture that a person sees on opening it."""

import contextlib
import io
import warnings

import numpy as np
import pillow_heif
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, UnidentifiedImageError

from tercet_common.errors import InvalidRequestError

# Pillow reads many more, some by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SRGB = ImageCms.createProfile("sRGB")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
Image.MAX_IMAGE_PIXELS = None  # The server's own limit takes its place.


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame as 8-bit sRGB: upright, on white, and without metadata."""
    if not data:
        raise InvalidRequestError("the image is empty")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > max_pixels:
                raise InvalidRequestError(
                    f"the image has {image.width}x{image.height} pixels, and the limit is {max_pixels:,}: "
                    "send a smaller one, or raise --max-image-pixels"
                )
            image.load()
            turn = _turn(image)
            picture = _to_rgb(image)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            "the image is damaged, or is not a JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF or BMP file"
        ) from None
    except Exception as error:  # Each decoder has exceptions of its own.
        raise InvalidRequestError(f"the image is truncated or damaged: {error}") from None
    # The copy is a plain image, which holds neither the file nor its EXIF.
    picture = picture.copy() if turn is None else picture.transpose(turn)
    picture.info = {}
    return picture


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Viewers show a picture with damaged EXIF as it is stored."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    grey = image.mode in ("1", "L", "LA", "La")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L" if grey else "RGB")
    if profile:
        image = _to_srgb(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """A profile that is damaged, or is for other channels, is ignored, as viewers ignore it."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            return ImageCms.profileToProfile(image, source, _SRGB, outputMode="RGB") or image
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey. Formats other than 16-bit state no white, so it is the first usual one that covers them."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    black, brightest = min(float(values.min()), 0), float(values.max())
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((white for white in whites if white >= brightest), brightest)
    values -= black
    values *= 255 / (white - black)
    grey = Image.fromarray(np.rint(values, out=values).astype(np.uint8))
    if clear is not None:
        grey.putalpha(Image.fromarray(~clear))
    return grey
