"""Shared memory that has no name, takes no room in /dev/shm, and goes with the last process that holds it."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(label: str) -> int:
    """A new, empty one's descriptor. conda's Python is built without `os.memfd_create`."""
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd
