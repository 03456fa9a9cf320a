"""Video files for tests, as bytes."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def scenes(seed, count, width=64, height=48):
    """Frames of smooth random colours, each unlike the others."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 3, 3, 3), dtype=np.uint8)
    return [np.array(Image.fromarray(each).resize((width, height), Image.Resampling.BICUBIC)) for each in coarse]


def film(frames, kind="mp4", codec="libx264", fps=10, times=None, pixels="yuv420p", sound=0, tweak=None, **options):
    """`times` are the frames' own, in seconds; `sound` is a track's length. `options` go to the container."""
    file = io.BytesIO()
    with av.open(file, "w", kind, container_options=options) as container:
        stream = container.add_stream(codec, rate=fps) if frames else None
        audio = container.add_stream("libopus" if kind == "webm" else "aac", rate=48000) if sound else None
        if stream:
            stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
            stream.codec_context.pix_fmt, stream.codec_context.thread_count = pixels, 1
            stream.codec_context.time_base = base = Fraction(1, 1000) if times else 1 / Fraction(fps)
            if codec == "libx264":  # or the same frames may give another file each time
                stream.codec_context.options = {"mbtree": "0"}
            if tweak:
                tweak(stream)
            for index, array in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(array, "rgba" if array.shape[2] == 4 else "rgb24")
                frame.pts, frame.time_base = round(times[index] * 1000) if times else index, base
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, int(48000 * sound)), np.float32), "fltp", "stereo")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return file.getvalue()


def gif(frames, milliseconds=100):
    first, *rest = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=milliseconds)
    return file.getvalue()


def video_url(data):
    return f"data:video/mp4;base64,{base64.b64encode(data).decode()}"


def video_arguments(files, options):
    """For a processor of transformers: every frame of each file, to be sampled at two a second by default."""
    videos, facts = [], []
    for file in files:
        with av.open(io.BytesIO(file)) as container:
            videos.append(np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]))
            facts.append({"total_num_frames": len(videos[-1]), "fps": float(container.streams.video[0].average_rate)})
    options = dict(options)
    own = {name: options.pop(name) for name in ("fps", "num_frames") if name in options}
    own |= options.pop("videos_kwargs", {})
    own = {"fps": None if "num_frames" in own else 2, "do_sample_frames": True, "video_metadata": facts} | own
    return options | {"videos": [videos], "videos_kwargs": own | {"cap_pixels_per_frame": False}}
