"""Cutting an image into a grid of square tiles, and putting the tiles' tokens together again."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from tercet_core.models.vision import Picture, end_rows, join_tiles, patches


def closest_grid(image: Image, tile: int, least: int, most: int) -> tuple[int, int]:
    """InternVL's rule: of the grids of `least` to `most` tiles, the rows and columns nearest to the image's shape."""
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    columns, rows = get_optimal_tiled_canvas((image.height, image.width), (tile, tile), least, most)
    return rows, columns


def closest_size(image: Image, sizes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """LLaVA-NeXT's rule: of these heights and widths, the one that keeps most of the image and pads it least."""
    from transformers.image_processing_utils import select_best_resolution

    return select_best_resolution((image.height, image.width), sizes)


def cut(views: Sequence[Tensor], tile: int, patch: int) -> np.ndarray:
    """Views of an image, [channels, height, width] in whole tiles, as the patches of one tile after another."""
    return torch.cat([patches(patches(view[None], tile).view(-1, 3, tile, tile), patch) for view in views]).numpy()


def trimmed_grid(
    image: Image, rows: int, columns: int, side: int, whole: Callable[[float], int] = int
) -> tuple[int, ...]:
    """LLaVA-NeXT's layout: an overview, then the image padded to a grid of tiles, less the tokens of the padding.

    A tile is `side` tokens across. Returns `rows`, `columns`, and the tokens cut from the top and from the left, as
    from the opposite edges. An empty grid stands for the overview alone.
    """
    height, width = rows * side, columns * side
    if image.width / image.height > width / height:
        return rows, columns, (height - whole(image.height * (width / image.width))) // 2, 0
    return rows, columns, 0, (width - whole(image.width * (height / image.height))) // 2


def trimmed_length(grid: tuple[int, ...], side: int) -> int:
    if not grid:
        return side**2 + 1
    rows, columns, top, left = grid
    return side**2 + (rows * side - 2 * top) * (columns * side - 2 * left + 1)


def join_trimmed(pictures: Sequence[Picture], tiles: Sequence[Tensor], newline: Tensor) -> Tensor:
    """Each picture's [tiles, side, side, hidden], as [tokens, hidden], with `newline` after each row of its grid."""
    parts = []
    for picture, own in zip(pictures, tiles, strict=True):
        rest = newline[None]
        if picture.grid:
            rows, columns, top, left = picture.grid
            grid = join_tiles(own[1:], rows, columns)
            rest = end_rows(grid[top : len(grid) - top, left : grid.shape[1] - left], newline)
        parts += [own[0].flatten(0, 1), rest]
    return torch.cat(parts)
