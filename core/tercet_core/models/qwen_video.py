"""Videos for Qwen's vision models: which frames are taken, at what size, and where their tokens lie in time."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from tercet_common.errors import InvalidRequestError
from tercet_core.batch import AXES
from tercet_core.models.checks import check_options, pixel_options
from tercet_core.models.qwen_vision import WholeImageFamily, pixel_bounds
from tercet_core.models.video import Clip, Video, VideoFamily, VideoRoom
from tercet_core.models.vision import Picture
from tercet_proto import workers_pb2 as pb

_FPS = 2
"""Qwen's own rate. For Qwen2-VL and Qwen2.5-VL, transformers states none and would take every frame."""
_LOW_DETAIL = 64
_LEAST_EMBEDDINGS = 16
"""Frames are thinned out rather than get fewer than this each."""
_VIDEO_ONLY = ("fps", "num_frames", "videos_kwargs")


class GridFamily(WholeImageFamily, VideoFamily):
    """The language model places the tokens of an image or video by frame, row and column."""

    tower_weights = r"model\.visual\."

    def positions(self, length: int, images: Sequence[pb.ImageLayout]) -> np.ndarray:
        positions = np.empty((AXES, length), np.int32)
        done = position = 0
        for image in images:
            _, rows, columns = image.grid
            run = np.stack(np.meshgrid(image.frame_times or [0], range(rows), range(columns), indexing="ij"))
            for start in (image.start + start for start in image.frame_starts or [0]):
                positions[:, done:start] = position + np.arange(start - done)
                position, done = position + start - done, start + run[0].size
                positions[:, start:done] = position + run.reshape(AXES, -1)
                position += run.max() + 1
        positions[:, done:] = position + np.arange(length - done)
        return positions

    def prepare(self, processor: Any, image: Image, low_detail: bool, options: Mapping[str, Any]) -> Picture:
        own = {name: value for name, value in options.items() if name not in _VIDEO_ONLY}
        return super().prepare(processor, image, low_detail, own)

    def prepare_video(
        self, processor: Any, video: Video, room: VideoRoom, low_detail: bool, options: Mapping[str, Any]
    ) -> Clip:
        videos = processor.video_processor
        if not isinstance(own := options.get("videos_kwargs") or {}, dict):
            raise InvalidRequestError("videos_kwargs must be a JSON object.", "mm_processor_kwargs")
        options = {name: value for name, value in {**options, **own}.items() if name != "videos_kwargs"}
        check_options(options, {**dict.fromkeys(_VIDEO_ONLY, object), **pixel_options(videos)}, "video")
        indices = _sample(videos, video, room, options.pop("fps", None), options.pop("num_frames", None))
        depth, side = videos.temporal_patch_size, videos.patch_size * videos.merge_size
        frames = -(-len(indices) // depth)

        height, width = self.frame_size(videos, video, len(indices), *pixel_bounds(videos, options))
        most = min(room.embeddings // frames, _LOW_DETAIL if low_detail else room.embeddings) * side**2
        if height * width > most:
            height, width = _fit(video, side, side**2, most)
        grid = (frames, height // side, width // side)
        if (embeddings := frames * grid[1] * grid[2]) > room.embeddings:
            raise ValueError(f"it needs {embeddings} tokens, and the limit is {room.embeddings} (--max-video-tokens)")

        padded = indices + indices[-1:] * (-len(indices) % depth)
        clip = Clip(_cut(videos, video, padded, grid), "", grid)
        seconds = np.reshape(padded, (frames, depth)) / video.fps
        self.place_frames(processor, clip, seconds, len(indices) / video.count * video.fps)
        return clip

    def frame_size(self, videos: Any, video: Video, frames: int, least: int, most: int) -> tuple[int, int]:
        """Height and width, for this many frames within the checkpoint's or the request's bounds on pixels."""
        return _fit(video, videos.patch_size * videos.merge_size, least, most)

    def place_frames(self, processor: Any, clip: Clip, seconds: np.ndarray, fps: float) -> None:
        """Sets the clip's text and times. `seconds` is [frames, depth]: when each was taken, at `fps` on average."""
        clip.text = processor.video_token * int(np.prod(clip.grid))
        clip.frame_times = range(clip.grid[0])


def _fit(video: Video, side: int, least: int, most: int) -> tuple[int, int]:
    from transformers.models.qwen2_vl.video_processing_qwen2_vl import smart_resize

    return smart_resize(video.height, video.width, side, least, most)


def _sample(videos: Any, video: Video, room: VideoRoom, fps: Any, count: Any) -> list[int]:
    """The frames that transformers' processor takes."""
    from transformers.video_utils import VideoMetadata

    depth, problem = videos.temporal_patch_size, None
    most = max(min(room.frames, room.embeddings // _LEAST_EMBEDDINGS), depth)
    if fps is not None and count is not None:
        problem = "Give fps or num_frames, not both."
    elif fps is not None and not (type(fps) in (int, float) and 0 < fps <= 1000):
        problem = "The video option 'fps' must be a number above 0, up to 1000."
    elif count is not None and not (type(count) is int and depth <= count <= most):
        problem = f"The video option 'num_frames' must be a whole number from {depth} to {most}."
    if problem:
        raise InvalidRequestError(problem, "mm_processor_kwargs")
    if video.count < depth:
        return [0] * depth
    sampler = copy.copy(videos)
    sampler.fps = sampler.num_frames = None
    sampler.max_frames = min(videos.max_frames, most)
    rate = None if count else fps or videos.fps or _FPS
    if count and count >= video.count:
        count = video.count // depth * depth
    indices = sampler.sample_frames(VideoMetadata(video.count, video.fps), num_frames=count, fps=rate).tolist()
    return [index for index in indices if index < video.count]  # a sum of rounded steps may reach the end


def _cut(videos: Any, video: Video, indices: list[int], grid: tuple[int, int, int]) -> np.ndarray:
    """[patches, channels, depth * values], frame by frame and square by square. One frame at a time is at full size."""
    from torchvision.transforms.v2.functional import resize

    (frames, rows, columns), patch, merge = grid, videos.patch_size, videos.merge_size
    depth, size = videos.temporal_patch_size, [rows * merge * patch, columns * merge * patch]
    pixels = torch.empty(frames, rows, columns, merge, merge, 3, depth, patch, patch, dtype=torch.uint8)
    for place, frame in enumerate(video.frames(indices)):
        sized = resize(torch.from_numpy(frame).permute(2, 0, 1), size, videos.resample)
        squares = sized.reshape(3, rows, merge, patch, columns, merge, patch).permute(1, 4, 2, 5, 0, 3, 6)
        pixels[place // depth, ..., place % depth, :, :] = squares
    return pixels.view(-1, 3, depth * patch * patch).numpy()
