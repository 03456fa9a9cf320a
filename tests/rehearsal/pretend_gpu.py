"""Runs the code that only a GPU takes, on a CPU, and holds it to a GPU's rules. It needs TRITON_INTERPRET=1.

Tensors stay in host memory, but those made for "cuda" say that they are there. Then:

- An operation or a kernel that mixes the two sides fails, and so does NumPy's view of a device tensor.
- Memory that has not been written holds garbage, and so does a download until the host has waited for it.
- A graph replays the calls of its capture on the same tensors, so it keeps any value that the host gave them.
- A capture may not wait for the device or copy from the host. Elsewhere, `waits` counts who does.

It says nothing of speed, of races between kernels, or of what CUDA's libraries accept.
"""

import contextlib
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

DEVICE = torch.device("cuda:0")
waits = Counter()
"""By file and line."""
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_SHAPED_BY_DATA = {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount", "argwhere"}
_interpreter = threading.Lock()  # it patches globals


class _Stream(threading.local):
    def __init__(self):
        self.downloads, self.captured = [], None


_stream = _Stream()


def _on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _spoil(tensor):
    tensor.untyped_storage().fill_(0xFF)  # NaN, or -1
    return tensor


def _finish(downloads):
    for fill in downloads:
        fill()
    downloads.clear()


def _wait(what):
    assert _stream.captured is None, f"{what} waits for the device, which a capture may not"
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename:
        frame = frame.f_back
    waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
    _finish(_stream.downloads)


class Device(TorchFunctionMode):
    """Each thread that uses the device enters one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = (resolve_name(function) or str(function)).removesuffix(".__get__"), dict(kwargs or {})
        name, given = name.rpartition(".")[2], _tensors((args, kwargs))
        there = any(map(_on_device, given))
        if there and name in ("device", "is_cuda", "is_cpu"):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        if name in ("to", "cpu"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], "cpu")
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        elif there:
            self._check(name, args, kwargs, given)
        if there and name in ("tensor", "as_tensor", "new_tensor"):
            _wait(name)
        result = function(*args, **kwargs)
        if there:
            old = [tensor.untyped_storage() for tensor in given]
            new = [all(tensor.untyped_storage() is not own for own in old) for tensor in _tensors(result)]
            for tensor, is_new in zip(_tensors(result), new, strict=True):
                if is_new:
                    (_spoil(tensor) if "empty" in name else tensor).untyped_storage().on_device = True
            if _stream.captured is not None and "empty" not in name:
                _stream.captured.append(lambda: self._again(function(*args, **kwargs), result, new))
        return result

    @staticmethod
    def _again(fresh, result, new):
        for source, target, is_new in zip(_tensors(fresh), _tensors(result), new, strict=True):
            if is_new:
                target.untyped_storage().copy_(source.untyped_storage())

    @staticmethod
    def _check(name, args, kwargs, given):
        assert name not in ("numpy", "__array__"), "NumPy cannot see a tensor on the device"
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        listed = any(isinstance(part, list) for part in tree_leaves(args[1:2], lambda x: isinstance(x, list)))
        hosts = [tensor for tensor in given if tensor.ndim and not _on_device(tensor)]
        if name == "copy_" and hosts:
            assert _stream.captured is None and _on_device(args[0]), "a copy from the host in a capture, or to it"
            if not kwargs.get("non_blocking"):
                _wait(name)
        elif indices and (listed or hosts or any(index.dtype == torch.bool for index in _tensors(indices))):
            assert all(any(tensor is index for index in indices) for tensor in hosts), f"{name} mixes host and device"
            _wait("an index")
        else:
            assert not hosts, f"{name} mixes host and device"
        repeats = name == "repeat_interleave" and len(given) > 1 and "output_size" not in kwargs
        if name in _READS or name in _SHAPED_BY_DATA or repeats:
            _wait(name)

    def _move(self, tensor, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        like = _tensors(args)
        was = _on_device(tensor)
        there = _on_device(like[0]) if like else was if device is None else device.type == "cuda"
        if was == there:
            return self.__torch_function__(torch.Tensor.type, (), (tensor, dtype or tensor.dtype))
        assert _stream.captured is None, "a copy between host and device in a capture"
        moved = tensor.to(dtype or tensor.dtype, copy=True)
        moved.untyped_storage().on_device = there
        if not non_blocking:
            _wait("a blocking copy")
        elif was:
            late = [moved.clone()]
            _spoil(moved)
            _stream.downloads.append(lambda: late and moved.copy_(late.pop()))
        return moved


class Event:
    def __init__(self):
        self._downloads = []

    def record(self):
        self._downloads, _stream.downloads = self._downloads + _stream.downloads, []

    def query(self):
        return False

    def synchronize(self):
        _finish(self._downloads)


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        _stream.captured = self._calls = []

    def capture_end(self):
        _stream.captured = None

    def replay(self):
        with torch._C.DisableTorchFunction():
            for call in self._calls:
                call()


def _launch(executor, *args, _run=GridExecutor.__call__, **kwargs):
    def run():
        with _interpreter, torch._C.DisableTorchFunction():
            _run(executor, *args, **kwargs)

    with torch._C.DisableTorchFunction():
        assert all(map(_on_device, _tensors((args, kwargs)))), f"{executor.fn.__name__} is given a host tensor"
    if _stream.captured is None:
        run()
    else:
        _stream.captured.append(run)


@contextlib.contextmanager
def pretending():
    """Workers that are built and run meanwhile may take GPU 0."""
    from tercet import compose
    from tercet_core import runner
    from tercet_core.worker import Worker

    def on_the_device(function):
        def wrapped(*args, **kwargs):
            with Device():
                return function(*args, **kwargs)

        return wrapped

    cuda = dict.fromkeys(("set_device", "graph_pool_handle"), lambda *_: None) | {
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": lambda: _finish(_stream.downloads),
        "current_stream": lambda _: SimpleNamespace(cuda_stream=1),
        "get_device_capability": lambda _: (8, 9),  # the interpreter lacks Hopper's chained launch
        "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=2),
        "Stream": object,
        "Event": Event,
        "CUDAGraph": Graph,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(GridExecutor, "__call__", _launch),
        mock.patch.multiple(runner, _GRAPH_SIZES=[2, 8], _WARM_UP_ROWS=[1]),
        mock.patch.object(compose._Builder, "__init__", on_the_device(compose._Builder.__init__)),
        mock.patch.object(compose._Builder, "build", on_the_device(compose._Builder.build)),
        mock.patch.object(Worker, "run", on_the_device(Worker.run)),
    ):
        yield
