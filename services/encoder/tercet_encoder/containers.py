"""Whether a video file has all the bytes that its container announces, which FFmpeg does not tell.

A container is a tree of parts, each of which starts with its size. A reader takes the place of one part, and gives the
place of the next, or of the first part inside it, and the size that the file must have. That is None if the writer
did not know it. A reader raises ValueError if no part starts at the place. What follows the size that an AVI or
FLV file states for itself, or a GIF's end mark, is no part of it.
"""

import re
import struct
from collections.abc import Callable
from enum import Enum, auto

_Step = tuple[int, int | None]

_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_FLV_SIZE, _FLV_HEAD = b"\x08filesize\0", 4096
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class Ending(Enum):
    WHOLE = auto()
    CUT = auto()
    OPEN = auto()
    """Nothing is missing, but it was written live, so a length in its header is a guess."""


def ending(data: bytes, container: str) -> Ending:
    """`container` is FFmpeg's name."""
    if not (read := _READERS.get(container.partition(",")[0])):
        return Ending.OPEN
    place, found = 0, Ending.WHOLE
    try:
        while place < len(data):
            place, needed = read(data, place)
            if needed is None:
                found = Ending.OPEN
            elif needed > len(data):
                return Ending.CUT
    except (ValueError, struct.error):  # such as the zeros with which a download reserves its room
        return Ending.CUT
    return found


def _matroska(data: bytes, place: int) -> _Step:
    name = _ebml_number(data, place)
    size = _ebml_number(data, place + len(name))
    start, unknown = place + len(name) + len(size), (1 << 7 * len(size)) - 1
    if (length := int.from_bytes(size) & unknown) == unknown:
        return start, None
    return start if name in (_SEGMENT, _CLUSTER) else start + length, start + length


def _ebml_number(data: bytes, place: int) -> bytes:
    (first,) = struct.unpack_from("B", data, place)
    if not first:
        raise ValueError
    return data[place : place + 9 - first.bit_length()]


def _mov(data: bytes, place: int) -> _Step:
    size, name = struct.unpack_from(">I4s", data, place)
    if not any(name):
        raise ValueError
    if size == 1:
        (size,) = struct.unpack_from(">Q", data, place + 8)
    if not size:  # it runs to the end
        return len(data), None
    end = needed = place + size
    if name == b"sidx":  # it lists the fragments that follow
        head = struct.Struct(">28xQ4x" if any(data[place + 8 : place + 9]) else ">24xI4x")
        (gap,) = head.unpack_from(data, place)
        needed += gap + sum(size & 0x7FFFFFFF for (size,) in struct.iter_unpack(">I8x", data[place + head.size : end]))
    return end, needed


def _avi(data: bytes, place: int) -> _Step:
    if place == 8 + int.from_bytes(data[4:8], "little") and not data.startswith(b"RIFF", place):
        return len(data), place
    name, size = struct.unpack_from("<4sI", data, place)
    if not any(name):
        raise ValueError
    if size == 0xFFFFFFFF:
        return len(data), None
    end = place + 8 + size
    return place + 12 if name in (b"RIFF", b"LIST") else end + size % 2, end


def _flv(data: bytes, place: int) -> _Step:
    if not place:
        stated = re.search(_FLV_SIZE + b"(.{8})", data[:_FLV_HEAD], re.DOTALL)
        return int.from_bytes(data[5:9]) + 4, (struct.unpack(">d", stated[1])[0] or None) if stated else None
    if _FLV_SIZE + struct.pack(">d", place) in data[:_FLV_HEAD]:
        return len(data), place
    if not data[place]:
        raise ValueError
    end = place + 11 + int.from_bytes(data[place + 1 : place + 4])
    return end + 4, end


def _asf(data: bytes, place: int) -> _Step:
    """A header, the packets, and an index that nothing needs. A broadcast's sizes mean nothing."""
    flags, packet = struct.unpack_from("<88xII", data, data.index(_ASF_PROPERTIES))
    if flags & 1:
        return len(data), None
    (header,) = struct.unpack_from("<16xQ", data)
    end = header + int.from_bytes(data[header + 16 : header + 24], "little")
    if not any(data[end - packet : end]):
        raise ValueError
    return len(data), end


def _gif(data: bytes, place: int) -> _Step:
    """A part is whole only if the end mark, or another part, follows it."""
    if not place:
        place = 13 + _palette(data, 10)
    elif data.startswith(b";", place):
        return len(data), place
    elif data[place] in b"!,":
        place += 2 if data.startswith(b"!", place) else 11 + _palette(data, place + 9)
        while place < len(data) and data[place]:
            place += 1 + data[place]
        place += 1
    else:
        raise ValueError
    return place, place + 1


def _palette(data: bytes, place: int) -> int:
    (flags,) = struct.unpack_from("B", data, place)
    return 6 << (flags & 7) if flags & 0x80 else 0


_READERS: dict[str, Callable[[bytes, int], _Step]] = {
    "matroska": _matroska,
    "mov": _mov,
    "avi": _avi,
    "flv": _flv,
    "asf": _asf,
    "gif": _gif,
}
