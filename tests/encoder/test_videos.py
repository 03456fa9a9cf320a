import io
import random
import socket
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tercet_common.errors import InvalidRequestError
from tercet_encoder import videos
from tercet_encoder.videos import VideoFile
from tests.support.pictures import picture
from tests.support.video_files import film, gif, scenes

SCENES = scenes(0, 20)
STREAMED = {"movflags": "frag_keyframe+empty_moov"}


def opened(data, max_frame_pixels=1 << 30, max_pixels=1 << 40):
    return VideoFile(data, max_frame_pixels, max_pixels)


def played(data):
    video = opened(data)
    return list(video.frames(range(video.count)))


def distance(one, other):
    return np.abs(one.astype(int) - other).mean()


def which(frames, among=SCENES):
    """The scene that each frame shows."""
    found = [int(np.argmin([distance(frame, scene) for scene in among])) for frame in frames]
    assert all(distance(frame, among[scene]) < 12 for frame, scene in zip(frames, found, strict=True))
    return found


def remuxed(data, kind, change, path=None, **options):
    """`change` takes the packets and gives those to write."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(path or file, "w", kind, container_options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return path.read_bytes() if path else file.getvalue()


def short_groups(stream):
    stream.codec_context.options = {"x264-params": "keyint=5:min-keyint=5:scenecut=0:b-adapt=0:bframes=2"}


def quiet(stream):
    stream.codec_context.options = {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"}


FILES = {
    "mp4": lambda: film(SCENES, tweak=short_groups),
    "mp4 with longer sound": lambda: film(SCENES, sound=4),
    "mp4 without a count": lambda: film(SCENES, tweak=short_groups, **STREAMED),
    "mov h265": lambda: film(SCENES, "mov", "libx265", tweak=quiet),
    "mov prores": lambda: film(SCENES, "mov", "prores", pixels="yuv422p10le"),
    "webm vp9 with longer sound": lambda: film(SCENES, "webm", "libvpx-vp9", sound=4),
    "webm without a length": lambda: film(SCENES, "webm", "libvpx", live="1"),
    "mkv": lambda: film(SCENES, "matroska", tweak=short_groups),
    "avi with reordered frames": lambda: film(SCENES, "avi", tweak=short_groups),
    "ts": lambda: film(SCENES, "mpegts", tweak=short_groups),
    "mpg": lambda: film(SCENES, "mpeg", "mpeg2video"),
    "flv": lambda: film(SCENES, "flv", tweak=short_groups),
    "wmv": lambda: film(SCENES, "asf", "wmv2"),
    "gif": lambda: gif(SCENES),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_frames_at_its_rate(name):
    video = opened(FILES[name]())
    assert (video.count, video.fps, video.width, video.height) == (20, 10, 64, 48)
    assert which(list(video.frames([0, 0, 1, 2, 7, 18, 19]))) == [0, 0, 1, 2, 7, 18, 19]


def test_frames_that_nothing_needs_are_not_decoded(monkeypatch):
    video, decode, seen = opened(FILES["mp4"]()), VideoFile._decode, []
    monkeypatch.setattr(VideoFile, "_decode", lambda *given: (seen.append(each) or each for each in decode(*given)))
    assert which(list(video.frames([0, 19]))) == [0, 19] and len(seen) < 18
    for index in range(20):
        assert which(list(video.frames([index]))) == [index]


def test_times_that_are_rounded_to_milliseconds_still_count_as_even():
    video = opened(film(SCENES, "webm", "libvpx", fps=Fraction(30000, 1001)))
    assert (video.count, video.fps) == (20, pytest.approx(29.97, abs=0.01))


@pytest.mark.parametrize("kind", ["mp4", "matroska", "gif"])
def test_with_a_variable_rate_a_frame_stays_for_as_long_as_it_is_on_screen(kind):
    times = [0, 0.1, 0.2, 3, 3.1, 5]
    data = gif(SCENES[:6], [100, 100, 2800, 100, 1900, 100]) if kind == "gif" else film(SCENES[:6], kind, times=times)
    video = opened(data)
    assert video.count / video.fps == pytest.approx(5.1, abs=0.11)
    assert which(list(video.frames([int(second * video.fps) for second in (0, 1, 2.9, 3.05, 4.9)]))) == [0, 2, 2, 3, 4]


def hold(packets):
    """MP4 keeps the duration of the frame that is stored last; the others, of the one that is shown last."""
    last = max(packets, key=lambda packet: packet.pts)
    last.duration = packets[-1].duration = int(8 / last.time_base)
    return packets


@pytest.mark.parametrize("frames", [19, 20])  # the last one to be shown is stored last, or is not
@pytest.mark.parametrize("kind", ["mp4", "mp4 in fragments", "matroska", "flv"])
def test_a_held_last_frame_stays_though_frames_are_stored_out_of_order(kind, frames):
    options = STREAMED if "fragments" in kind else {}
    video = opened(remuxed(film(SCENES[:frames], tweak=short_groups), kind.split()[0], hold, **options))
    assert video.count / video.fps == pytest.approx((frames - 1) / 10 + 8, abs=0.21)
    assert which(list(video.frames([0, video.count // 2, video.count - 1]))) == [0, frames - 1, frames - 1]


@pytest.mark.parametrize(("kind", "codec"), [("avi", "mpeg4"), ("asf", "wmv2")])
def test_a_held_last_frame_stays_where_only_the_header_tells_of_it(kind, codec):
    video = opened(remuxed(film(SCENES, "avi", codec), kind, hold))
    assert video.count / video.fps == pytest.approx(9.9, abs=0.1)


@pytest.mark.parametrize("trailer", [bytes(512), b"TAG" + b"x" * 125, b"\r\n"], ids=["padding", "a tag", "a newline"])
@pytest.mark.parametrize(("kind", "codec"), [("avi", "mpeg4"), ("flv", "libx264")])
def test_bytes_past_the_stated_size_do_not_make_a_held_last_frame_a_cut(kind, codec, trailer):
    video = opened(remuxed(film(SCENES, kind, codec), kind, hold) + trailer)
    assert video.count / video.fps == pytest.approx(9.9, abs=0.21)


@pytest.mark.parametrize("late", [3, 30])
@pytest.mark.parametrize("codec", ["flv", "libx264"])
def test_a_held_last_frame_stays_in_an_flv_whose_clock_starts_late(codec, late):
    video = opened(remuxed(film(SCENES, "flv", codec, times=[late + i / 10 for i in range(20)]), "flv", hold))
    assert video.count / video.fps == pytest.approx(9.9, abs=0.11)


def test_a_gif_is_whole_if_its_parts_lead_to_the_end_mark():
    data = gif(SCENES)
    assert which(played(data + b"x" * 200)) == list(range(20))
    for place in [place for place, byte in enumerate(data[:-1]) if byte == ord(";")][::10]:
        with pytest.raises(InvalidRequestError, match="truncated"):
            played(data[: place + 1])


def test_a_pause_before_the_last_frame_is_not_counted_twice():
    video = opened(film(SCENES[:6], times=[0, 0.1, 0.2, 5, 5.1, 5.2], tweak=short_groups))
    assert video.count / video.fps == pytest.approx(5.3, abs=0.11)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("kind", ["matroska", "avi", "asf", "flv"])
def test_a_length_that_was_guessed_before_recording_is_ignored(kind):
    with av.open(file := Pipe(), "w", kind) as container:
        container.metadata["DURATION"] = "00:01:00"
        stream = container.add_stream("flv" if kind == "flv" else "mpeg4", rate=10, width=64, height=48)
        for scene in SCENES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene)))
        container.mux(stream.encode())
    assert which(played(file.getvalue())) == list(range(20))


@pytest.mark.parametrize("size", [(1, 1), (33, 17), (5, 301)])
def test_one_frame_of_an_odd_size_is_read(size):
    frames = scenes(1, 1, *size)
    for data in (film(frames, pixels="yuv444p"), gif(frames)):
        assert which(played(data), frames) == [0]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_stands_upright(quarters, mirrored):
    data = film(SCENES[:2], tweak=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored))
    seen = [np.rot90(scene, quarters)[:, :: -1 if mirrored else 1] for scene in SCENES[:2]]
    assert which(played(data), seen) == [0, 1]
    assert (opened(data).height, opened(data).width) == seen[0].shape[:2]


def test_a_rotation_that_h264_states_once_turns_every_frame():
    orientation = bytes.fromhex("06 2f03 080009 80")  # an SEI message: a quarter turn to the left, which persists

    def turn(packets):
        first = av.Packet(struct.pack(">I", len(orientation)) + orientation + bytes(packets[0]))
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(first, name, getattr(packets[0], name))
        return [first, *packets[1:]]

    seen = [np.rot90(scene) for scene in SCENES[:4]]
    assert which(played(remuxed(film(SCENES[:4]), "mp4", turn)), seen) == [0, 1, 2, 3]


def test_wide_pixels_widen_the_video():
    data = film(SCENES[:2], tweak=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(3, 2)))
    assert (opened(data).width, opened(data).height) == (96, 48)


def test_what_is_transparent_is_white():
    clear = np.dstack([SCENES[0], np.full((48, 64), 255, np.uint8)])
    clear[:, :32] = 0
    seen = np.where(clear[:, :, 3:], SCENES[0], 255)
    for data in (gif([clear]), film([clear], "mov", "png", pixels="rgba")):
        assert which(played(data), [seen]) == [0]


def coloured(yuv, pixels="yuv420p", **tags):
    """One frame of one colour, in a file that states how to read it."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate=10, width=16, height=16, pix_fmt=pixels)
        frame = av.VideoFrame(16, 16, pixels)
        for plane, value in zip(frame.planes, yuv, strict=True):
            np.frombuffer(plane, np.uint16 if "10" in pixels else np.uint8)[:] = value
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return played(file.getvalue())[0][8, 8].astype(int)


def test_colours_follow_the_files_matrix_and_range():
    assert coloured((173, 42, 26), colorspace=1, color_range=1) == pytest.approx((0, 255, 0), abs=5)  # BT.709
    assert coloured((145, 54, 34), colorspace=6, color_range=1) == pytest.approx((0, 255, 0), abs=5)  # BT.601
    assert coloured((16, 128, 128), color_range=2) == pytest.approx((16, 16, 16), abs=3)


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (10, "BT.2020 constant luminance")])
def test_colours_that_cannot_be_converted_are_not_called_damage(matrix, name):
    with pytest.raises(InvalidRequestError, match=f"^the video's colour space is not supported.*{name}"):
        coloured((128, 128, 128), colorspace=matrix)


def test_the_white_of_a_video_of_high_dynamic_range_is_not_grey():
    """Paper white is 58% of PQ's signal, which would read as 148."""
    white = coloured((573, 512, 512), "yuv420p10le", colorspace=9, color_primaries=9, color_trc=16, color_range=1)
    assert white.min() > 180


def test_what_an_editor_trimmed_away_stays_hidden():
    def trim(packets):
        for packet in packets:
            shift = int(Fraction(3, 10) / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    assert which(played(remuxed(FILES["mp4"](), "mp4", trim))) == list(range(3, 20))


def test_a_recording_that_starts_in_mid_stream_starts_at_its_first_whole_frame():
    assert which(played(remuxed(FILES["ts"](), "mpegts", lambda packets: packets[2:]))) == list(range(5, 20))


def still(kind):
    Image.fromarray(SCENES[0]).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"<html>Not found</html>", "not an MP4"),
        (lambda: picture(1), "not an MP4"),
        (lambda: still("AVIF"), "send it as an image"),
        (lambda: film([], sound=1), "no video track, only sound"),
        (lambda: film([], "webm", sound=1), "no video track, only sound"),
        (lambda: FILES["mkv"]().replace(b"V_MPEG4/ISO/AVC", b"V_MPEG4/ISO/XYZ"), "codec is not supported"),
        (lambda: film(SCENES[:2], "matroska", times=[0, 90_000]), "more than 24 hours"),
    ],
)
def test_what_is_no_video_is_refused_with_the_cause(make, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        played(make())


@pytest.mark.parametrize("name", ["mp4", "mp4 for the web", "mkv", "avi with reordered frames", "flv", "wmv", "gif"])
def test_a_truncated_file_is_refused(name, tmp_path):
    if name in FILES:
        data = FILES[name]()
    else:
        data = remuxed(FILES["mp4"](), "mp4", list, tmp_path / "web.mp4", movflags="faststart")
    for share in (0.01, 0.3, 0.5, 0.7):
        with pytest.raises(InvalidRequestError, match="truncated"):
            played(data[: int(len(data) * share)])


@pytest.mark.parametrize(("kind", "codec"), [("matroska", "libx264"), ("flv", "flv"), ("asf", "wmv2")])
def test_a_long_pause_does_not_hide_a_cut(kind, codec):
    data = film(scenes(2, 40, 160, 120), kind, codec, times=[0, *(20 + index / 10 for index in range(39))])
    video, draw = opened(data), random.Random(kind)
    assert video.count / video.fps == pytest.approx(23.9, abs=0.11)
    for _ in range(10):
        cut = data[: int(len(data) * draw.uniform(0.2, 0.8))]
        for file in (cut, cut.ljust(len(data), b"\0")):
            with pytest.raises(InvalidRequestError, match="truncated"):
                opened(file)


def test_a_cut_between_fragments_is_refused_if_they_are_listed(tmp_path):
    data = remuxed(FILES["mp4"](), "mp4", list, tmp_path / "dash.mp4", movflags="dash+global_sidx+frag_keyframe")
    assert opened(data).count == 20
    with pytest.raises(InvalidRequestError, match="truncated"):
        opened(data[: data.rindex(b"moof") - 4])


@pytest.mark.parametrize("name", FILES)
def test_random_damage_gives_frames_or_a_refusal(name):
    whole, draw, refused = FILES[name](), random.Random(name), 0
    for _ in range(12):
        data = bytearray(whole)
        for _ in range(draw.choice([1, 4, 200])):
            data[int(draw.random() ** 3 * len(data)) * draw.choice([1, -1])] = draw.randrange(256)
        try:
            video = opened(bytes(data))
            frames = list(video.frames([0, video.count // 2, video.count - 1]))
            assert [(frame.dtype, frame.shape[2]) for frame in frames] == [(np.uint8, 3)] * 3
        except InvalidRequestError:
            refused += 1
    assert refused


def test_a_playlist_opens_neither_a_file_nor_an_address(tmp_path, monkeypatch):
    (path := tmp_path / "private.ts").write_bytes(FILES["ts"]())
    monkeypatch.chdir(tmp_path)
    with av.open(io.BytesIO(b"ffconcat version 1.0\nfile private.ts\n")) as unguarded:
        assert len(list(unguarded.decode())) == len(SCENES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (path.name, path, path.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/private.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                with pytest.raises(InvalidRequestError, match="not an MP4"):
                    opened(playlist.encode())
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_past_a_limit_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(VideoFile, "_decode", lambda *_: pytest.fail("It was decoded."))
    for data in (FILES["mp4"](), FILES["webm without a length"]()):
        with pytest.raises(InvalidRequestError, match=r"64x48 pixels.*3,071"):
            opened(data, max_frame_pixels=64 * 48 - 1)
        with pytest.raises(InvalidRequestError, match="--max-video-pixels"):
            opened(data, max_pixels=20 * 64 * 48 - 1)
        with monkeypatch.context() as patch, pytest.raises(InvalidRequestError, match="more than 19 frames"):
            patch.setattr(videos, "MAX_FRAMES", 19)
            opened(data)


def test_a_huge_frame_is_never_allocated():
    small = gif(SCENES[:2])
    with pytest.raises(InvalidRequestError, match="more than 35,389,440 pixels"):
        opened(small[:6] + struct.pack("<HH", 30000, 30000) + small[10:])
