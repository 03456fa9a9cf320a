"""Image files as people have them, each with the picture that a viewer shows for it."""

import functools
import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from tests.support.pictures import picture

pillow_heif.register_heif_opener()
COLOURS = np.array(Image.open(io.BytesIO(picture(0, 64, 48))))


def save(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def claiming(width, height):
    """A tiny PNG whose header gives this size."""
    data = save(COLOURS)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def _exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _swapped_profile():
    """An ICC profile like sRGB, but with the red and blue primaries exchanged."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))


@functools.cache
def image_files():
    """For each name: the file, what is seen as [height, width, 3], and whether the two are exactly equal."""
    rgb, grey = COLOURS, COLOURS[:, :, 0]
    as_rgb = np.dstack([grey] * 3)
    hole = np.zeros(grey.shape, bool)
    hole[10:30, 5:40] = True
    alpha = np.where(hole, 0, 255).astype(np.uint8)
    palette = Image.fromarray(rgb).quantize(200)
    quantized = np.array(palette.convert("RGB"))
    holed = palette.copy()
    holed.paste(199, (5, 10, 40, 30))
    deep = grey.astype(np.uint16) * 257
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - rgb)]}

    def on_white(pixels, clear=hole):
        return np.where(clear[:, :, None], 255, pixels).astype(np.uint8)

    # What a camera stores for each EXIF orientation.
    stored = [rgb, rgb[:, ::-1], rgb[::-1, ::-1], rgb[::-1], rgb.swapaxes(0, 1), np.rot90(rgb)]
    stored += [rgb[::-1, ::-1].swapaxes(0, 1), np.rot90(rgb, -1)]
    exact = {
        **{f"orientation {n}": (save(pixels, exif=_exif(n)), rgb) for n, pixels in enumerate(stored, 1)},
        "turned TIFF": (save(stored[5], "TIFF", exif=_exif(6)), rgb),
        "turned WebP": (save(stored[5], "WEBP", lossless=True, exif=_exif(6)), rgb),
        "damaged EXIF": (save(rgb, exif=b"Exif\0\0MM\0*\xff\xff"), rgb),
        "damaged profile": (save(rgb, icc_profile=b"not a profile"), rgb),
        "RGBA": (save(np.dstack([rgb, alpha])), on_white(rgb)),
        "grey with alpha": (save(np.dstack([grey, alpha])), on_white(as_rgb)),
        "clear palette entry": (save(holed, transparency=199), on_white(quantized, np.array(holed) == 199)),
        "clear grey": (save(grey, transparency=int(grey[0, 0])), on_white(as_rgb, grey == grey[0, 0])),
        "clear 16-bit grey": (save(deep, transparency=int(deep[0, 0])), on_white(as_rgb, grey == grey[0, 0])),
        "grey": (save(grey), as_rgb),
        "1-bit": (save(hole), on_white(rgb * 0)),
        "CMYK TIFF": (save(Image.fromarray(rgb).convert("CMYK"), "TIFF"), rgb),
        "16-bit PNG": (save(deep), as_rgb),
        "big-endian 16-bit TIFF": (save(deep.astype(">u2"), "TIFF"), as_rgb),
        "32-bit TIFF": (save(deep.astype(np.int32), "TIFF"), as_rgb),
        "float TIFF": (save(grey.astype(np.float32) / 255, "TIFF"), as_rgb),
        "BMP": (save(rgb, "BMP"), rgb),
        "animated GIF": (save(palette, "GIF", **frames), quantized),
    }
    close = {
        **{kind: (save(rgb, kind, quality=95), rgb) for kind in ("JPEG", "WEBP", "AVIF", "HEIF")},
        **{
            f"turned {kind}": (save(stored[5], kind, quality=95, exif=_exif(6)), rgb)
            for kind in ("JPEG", "AVIF", "HEIF")
        },
        "two-picture JPEG": (save(rgb, "MPO", quality=95, **frames), rgb),
        "CMYK JPEG": (save(Image.fromarray(rgb).convert("CMYK"), "JPEG", quality=95), rgb),
        "half clear": (save(np.dstack([rgb, alpha * 0 + 128])), rgb // 2 + 127),
        "ICC profile": (save(rgb[:, :, ::-1], icc_profile=_swapped_profile()), rgb),
    }
    return {name: (*entry, name in exact) for name, entry in (exact | close).items()}
