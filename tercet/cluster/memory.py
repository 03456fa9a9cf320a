"""How much memory is free, found without torch."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]


def free_on_host(available: int | None = None, cgroups: Path = _CGROUPS) -> int:
    """The machine's `available` bytes, or fewer under a container's limit. Cached files count as free."""
    import psutil  # the child process below has no site packages

    available = psutil.virtual_memory().available if available is None else available
    for files in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            limit, used, details = ((cgroups / name).read_text() for name in files)
            counts = dict(line.split() for line in details.splitlines())
            cached = sum(int(counts.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(used) + cached)
    return available


def free_on_gpus(visible: str | None = None) -> list[int]:
    """By CUDA's numbering. A child process asks, because asking takes a context on each GPU."""
    environment = None if visible is None else os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    probe = subprocess.run([sys.executable, "-I", "-S", __file__], stdout=subprocess.PIPE, check=True, env=environment)
    return [int(line) for line in probe.stdout.split()]


def _ask_the_driver() -> None:
    """It sees the GPUs that CUDA_VISIBLE_DEVICES leaves, in the order in which torch does."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    count = ctypes.c_int()
    if error := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        if error != _NO_DEVICE:
            name = ctypes.c_char_p(b"")
            cuda.cuGetErrorName(error, ctypes.byref(name))
            cause = f"{error} {(name.value or b'').decode()}".strip()
            print(f"The CUDA driver does not start (error {cause}), so Tercet will use the CPU.", file=sys.stderr)
        return
    for number in range(count.value):
        gpu, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        cuda.cuDeviceGet(ctypes.byref(gpu), number)
        if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu):  # one that is full or taken has 0 free
            cuda.cuCtxSetCurrent(context)
            cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            cuda.cuDevicePrimaryCtxRelease_v2(gpu)
        print(free.value)


if __name__ == "__main__":
    _ask_the_driver()
