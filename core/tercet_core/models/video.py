"""What a family that takes videos provides. To the rest of the server, a video is an image with more frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tercet_core.models.family import VisionFamily
from tercet_core.models.vision import Picture


class Video(Protocol):
    """A video as it plays: `count` frames at an even rate."""

    count: int
    fps: float
    height: int
    width: int

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """[height, width, 3] in sRGB for each index, in rising order. A file may change its size on the way."""


@dataclass(frozen=True)
class VideoRoom:
    """The most that one video may take."""

    frames: int
    embeddings: int


@dataclass(slots=True)
class Clip(Picture):
    """Its `grid` is frames, rows and columns, where a frame is as many of the file's as a patch is deep. A tower
    sees each frame by itself."""

    frame_times: Sequence[int] = ()
    """As in ImageLayout. If empty, text lies between the frames."""

    def stills(self) -> list[Picture]:
        return [Picture(pixels, "", (1, *self.grid[1:])) for pixels in np.split(self.pixels, self.grid[0])]


class VideoFamily(VisionFamily):
    video_wrapper: tuple[int, ...] = ()
    """As in ModelFacts."""

    @property
    def video_marker(self) -> int:
        """The token that a chat template writes for a video, and that stands for each of its embeddings."""
        return self.config.video_token_id

    def prepare_video(
        self, processor: Any, video: Video, room: VideoRoom, low_detail: bool, options: Mapping[str, Any]
    ) -> Clip:
        """As `prepare`."""
        raise NotImplementedError
