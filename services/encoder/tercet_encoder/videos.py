"""From the bytes of a video file to the frames that a person sees on playing it.

Headers often lack a count of the frames, or are wrong about it. So the file is read twice: once without decoding,
for the time of each frame, and once for the frames that are wanted.
"""

import contextlib
import errno
import io
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from tercet_common.errors import InvalidRequestError
from tercet_encoder.containers import Ending, ending

# FFmpeg reads many more, among them playlists and scripts that name files and addresses.
_CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,flv,asf"
_KINDS = "an MP4, MOV, WebM, MKV, GIF, AVI, MPEG, FLV or WMV file"
_IMAGE_BRANDS = ("mif1", "heic", "heix", "avif")  # in MP4's container, where a stream is one tile of the picture

MAX_FRAMES = 250_000
MAX_FRAME_PIXELS = 8192 * 4320
MAX_SECONDS = 24 * 3600
_UNEVEN_FPS = 30.0
_SLACK = 0.25  # seconds by which a header and the frames may disagree
_THREADS = 4
_DECODER = {"max_pixels": str(MAX_FRAME_PIXELS + (1 << 20))}  # checked before a frame is allocated, padding included
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_RARE_MATRICES = {8: "YCgCo", 10: "BT.2020 constant luminance", 11: "SMPTE 2085", 14: "ICtCp"}

_Turn = tuple[bool, int, int]
"""Whether rows and columns change places on screen, and the direction of each after that."""


class VideoFile:
    """A video whose frames are unevenly spaced plays at 30 a second or more, each the one that is on screen then."""

    def __init__(self, data: bytes, max_frame_pixels: int, max_pixels: int) -> None:
        if not data:
            raise InvalidRequestError("the video is empty")
        self._data, self._max_pixels = data, max_pixels
        self._max_frame_pixels = min(max_frame_pixels, MAX_FRAME_PIXELS)
        with self._open() as (container, stream):
            rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
            self._times, end, self._stamped = self._scan(container, stream, next(iter(rates), _UNEVEN_FPS))
        self.count, self.fps = _pace(self._times, end, rates)
        with self._open() as (container, stream):
            sized = stream.codec_context.width
            try:
                _, first = next(self._decode(container, stream))
            except av.FFmpegError:
                if sized:
                    raise
                # A decoder that refuses a size does not tell it.
                raise _damaged(f"its frames are unreadable or have more than {MAX_FRAME_PIXELS:,} pixels") from None
            self.height, self.width = first.height, round(first.width * (stream.sample_aspect_ratio or 1)) or 1
            self._turn = _turn(first) or (False, 1, 1)  # H.264 may state it once, for the frames that follow too
            if self._turn[0]:
                self.height, self.width = self.width, self.height

    def frames(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        moments = [self._times[0] + (index + 0.5) / self.fps for index in reversed(indices)]
        with self._open() as (container, stream):
            decoded = self._decode(container, stream, self._unwanted(stream, moments))
            since, shown = next(decoded)
            colours = VideoReformatter()  # it keeps its tables from frame to frame
            for time, frame in decoded:
                yield from _held(shown, moments, time, colours, self._turn)
                if not moments:
                    return
                since, shown = time, frame
            if self._stamped and np.count_nonzero(self._times > since) > 2:
                raise _damaged("its last frames cannot be decoded")
            yield from _held(shown, moments, np.inf, colours, self._turn)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        """FFmpeg gets the bytes, and no way to open anything else."""
        guards = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        try:
            container = av.open(io.BytesIO(self._data), "r", None, dict(_DECODER), guards, io_open=_refuse)
        except (av.FFmpegError, OSError, ValueError):
            raise InvalidRequestError(f"the video is truncated or damaged, or is not {_KINDS}") from None
        try:
            with container:
                yield container, _main_stream(container)
        except (av.FFmpegError, OSError) as error:
            raise _damaged(str(error.strerror)) from None

    def _check_size(self, width: int, height: int, frames: int, pixels: int) -> None:
        if width * height > self._max_frame_pixels:
            raise InvalidRequestError(
                f"the video's frames have {width}x{height} pixels, and the limit is {self._max_frame_pixels:,}: "
                "send a smaller one"
            )
        if frames > MAX_FRAMES:
            raise InvalidRequestError(f"the video has more than {MAX_FRAMES:,} frames: send a shorter one")
        if pixels > self._max_pixels:
            raise InvalidRequestError(
                f"the video's frames of {width}x{height} have more than {self._max_pixels:,} pixels in all: "
                "send a shorter or smaller one, or raise --max-video-pixels"
            )

    def _scan(self, container: InputContainer, stream: av.VideoStream, rate: float) -> tuple[np.ndarray, float, bool]:
        """When each frame starts, when the last ends, and whether a decoded frame knows its own time."""
        width, height = stream.codec_context.width, stream.codec_context.height
        listed = 0 if container.format.name == "avi" else stream.frames  # AVI counts ticks, with or without a frame
        self._check_size(width, height, listed, listed * width * height)
        last = stream.index_entries[-1] if len(stream.index_entries) else None
        if last and "mov" in container.format.name and last.pos + last.size > len(self._data):
            raise _damaged("it ends before its last frame")
        if container.format.name == "gif" and ending(self._data, "gif") is not Ending.WHOLE:
            raise _damaged("it has no end mark")

        stamped = container.format.name not in ("avi", "asf", "mpeg")  # these keep only the order of decoding
        spans: list[tuple[float, float]] = []
        reached: defaultdict[str, float] = defaultdict(float)  # by the kind of track
        packets, begun, first = 0, False, np.inf
        for packet in container.demux():
            if not packet.size:
                continue
            first = min(first, _seconds(packet.dts, packet))
            stamp = packet.pts if stamped and packet.pts is not None else packet.dts
            start = spans[-1][1] if stamp is None and spans else _seconds(stamp, packet)
            end = start + (_seconds(packet.duration, packet) or 1 / rate)
            kind = packet.stream.type if packet.stream else "data"
            reached[kind] = max(reached[kind], end)
            if packet.stream_index != stream.index:
                continue
            packets += 1
            self._check_size(width, height, packets, packets * width * height)
            if packet.is_corrupt:
                raise _damaged("a frame is incomplete")
            begun |= packet.is_keyframe
            if begun and not packet.is_discard:  # an edit list hides what was trimmed away
                stamped &= packet.pts is not None
                spans.append((start, end))
        if not spans:
            raise _damaged("it has no frames")
        times = np.sort([start for start, _ in spans])
        end = max(_end(container, stream, spans, times), self._held_until(container, stream, first, reached))
        if end - times[0] > MAX_SECONDS:
            raise InvalidRequestError(f"the video lasts more than {MAX_SECONDS // 3600} hours: send a shorter one")
        return times, end, stamped

    def _held_until(
        self, container: InputContainer, stream: av.VideoStream, first: float, reached: dict[str, float]
    ) -> float:
        """The header's end, if the tracks stop short of it in a file that is whole. A file that is cut is refused."""
        name = container.format.name
        stated = _seconds(stream.frames, stream) if name == "avi" else (container.duration or 0) / av.time_base
        start = 0 if "matroska" in name else (container.start_time or 0) / av.time_base
        played = max(reached["video"], reached["audio"])  # an early subtitle may last to the end
        forgotten = name == "asf" and not stated  # FFmpeg drops the length of a WMV file whose size is wrong
        if not forgotten and start + stated - played <= _SLACK:
            return -np.inf
        found = ending(self._data, name)
        if found is Ending.CUT:
            whole = f"of its {stated:.1f} " if stated else ""
            raise _damaged(f"it ends after {played - start:.1f} {whole}seconds")
        if name == "flv" and abs(stated - played) > _SLACK:
            stated += first  # FFmpeg writes the length, and others the last time
        unexplained = stated - max(reached.values()) > _SLACK and "mov" not in name  # MP4 has a length for each track
        return stated if found is Ending.WHOLE and unexplained else -np.inf

    def _unwanted(self, stream: av.VideoStream, moments: list[float]) -> set[float]:
        """The times of frames that need decoding only if others build on them, which H.264 states reliably."""
        if not self._stamped or stream.codec_context.name != "h264":
            return set()
        shown = self._times.searchsorted(moments) - 1
        before = np.maximum(shown - 1, 0)  # a frame may come as two fields
        return set(np.delete(self._times, [*shown, *before, -1]).tolist())

    def _decode(
        self, container: InputContainer, stream: av.VideoStream, unwanted: Container[float] = ()
    ) -> Iterator[tuple[float, av.VideoFrame]]:
        """Frames with their times; at least one."""
        stream.codec_context.options = dict(_DECODER)
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", _THREADS
        count, pixels, begun = 0, 0, False
        for packet in container.demux(stream):
            begun |= packet.is_keyframe  # a recording may start in the middle of a stream
            stream.codec_context.skip_frame = "NONREF" if _seconds(packet.pts, packet) in unwanted else "DEFAULT"
            for frame in packet.decode() if begun else ():
                pixels += frame.width * frame.height
                self._check_size(frame.width, frame.height, count, pixels)
                if frame.is_corrupt:
                    raise _damaged("a frame has errors")
                own = frame.time if self._stamped else None
                yield self._times[min(count, len(self._times) - 1)] if own is None else own, frame
                count += 1
        if not count:
            raise _damaged("no frame can be decoded")


def _seconds(ticks: int | None, of: av.Packet | av.VideoStream) -> float:
    return float((ticks or 0) * (of.time_base or 0))


def _refuse(url: str, flags: int, options: object) -> NoReturn:
    raise InvalidRequestError("the video refers to another file, and only its own bytes are read")


def _damaged(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"the video is truncated or damaged: {cause}")


def _main_stream(container: InputContainer) -> av.VideoStream:
    if container.metadata.get("major_brand") in _IMAGE_BRANDS:
        raise InvalidRequestError("the video is a HEIC or AVIF picture: send it as an image")
    covers = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & covers]
    if not streams:
        if container.streams.audio:
            raise InvalidRequestError("the file has no video track, only sound")
        raise _damaged("it has no video track")
    stream = max(streams, key=lambda stream: stream.disposition & Disposition.default)
    if stream.codec_context is None:
        raise InvalidRequestError("the video's codec is not supported: convert it to H.264, H.265, VP9 or AV1")
    return stream


def _end(
    container: InputContainer, stream: av.VideoStream, spans: list[tuple[float, float]], times: np.ndarray
) -> float:
    """When the last frame leaves the screen. A recording that ends on a still screen holds it for long."""
    end = spans[-1][1] if spans == sorted(spans) else float(times[-1] + np.median(np.diff(times)))
    stated = max(spans)[1]
    if "mov" in container.format.name:
        # Where frames are stored out of order, a packet's duration may be that of another frame, so the track's counts.
        # A file in fragments lists no frames, and measures its track from zero.
        stated = _seconds(stream.duration, stream) + (_seconds(stream.start_time, stream) if stream.frames else 0)
    return stated if stated - end > _SLACK else end


def _pace(times: np.ndarray, end: float, rates: list[float]) -> tuple[int, float]:
    """The count and rate of frames: the file's own, if one of its stated `rates` fits every frame."""
    starts, seconds = times - times[0], end - times[0]
    for rate in rates:
        if np.abs(starts * rate - np.arange(len(times))).max() < 0.49 and seconds * rate < len(times) + 1:
            return len(times), rate
    fps = max(_UNEVEN_FPS, len(times) / max(seconds, 1 / _UNEVEN_FPS))
    return max(round(seconds * fps), 1), fps


def _held(
    frame: av.VideoFrame, moments: list[float], until: float, colours: VideoReformatter, turn: _Turn
) -> Iterator[np.ndarray]:
    """The frame once for each moment before `until`. Those are taken from the end of the list."""
    pixels = None
    while moments and moments[-1] < until:
        moments.pop()
        pixels = _as_seen(frame, colours, turn) if pixels is None else pixels
        yield pixels


def _as_seen(frame: av.VideoFrame, colours: VideoReformatter, turn: _Turn) -> np.ndarray:
    """Upright, on white, and with high dynamic range mapped to the usual one."""
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        clear = Image.fromarray(_convert(frame, colours, format="rgba"))
        pixels = np.array(Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear))[:, :, :3]
    else:
        curve, primaries = (ColorTrc.BT709, ColorPrimaries.BT709) if frame.color_trc in _HDR else (None, None)
        pixels = _convert(frame, colours, format="rgb24", dst_color_trc=curve, dst_color_primaries=primaries)
    sideways, down, across = _turn(frame) or turn
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if sideways else pixels)[::down, ::across])


def _convert(frame: av.VideoFrame, colours: VideoReformatter, **target: Any) -> np.ndarray:
    try:
        return colours.reformat(frame, threads=1, **target).to_ndarray()
    except av.FFmpegError as error:
        if error.errno != errno.ENOTSUP:
            raise
        matrix = _RARE_MATRICES.get(frame.colorspace, frame.colorspace)
        raise InvalidRequestError(
            f"the video's colour space is not supported ({frame.format.name}, matrix {matrix}, "
            f"primaries {frame.color_primaries}, transfer {frame.color_trc}): convert it to BT.709"
        ) from None


def _turn(frame: av.VideoFrame) -> _Turn | None:
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    sideways = abs(b) > abs(a)
    down, across = (b, c) if sideways else (d, a)
    return sideways, -1 if down < 0 else 1, -1 if across < 0 else 1
