"""A checkpoint's tensors by name. Every one must be taken: a missing or left-over weight is an error."""

import copy
import hashlib
import json
import math
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tercet_common.errors import StartError
from tercet_core.models import quantised
from tercet_core.parallel.shard import Shard, Size, share_of, whole_shape


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a single file goes before an index, which saving over a sharded model leaves behind."""
    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists() and not (folder / "model.safetensors").exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    for name in names:
        if not (folder / name).exists():
            raise StartError(f"{folder} has no {name}. Tercet loads safetensors; --load-format dummy needs no weights.")
    return [folder / name for name in sorted(names)]


class Weights:
    def __init__(
        self, files: Sequence[Path], renames: Sequence[tuple[str, str]], dtype: torch.dtype, device: torch.device
    ) -> None:
        """With no files the weights are random, and the same in every worker. `renames` are regular expressions."""
        self.dtype = dtype
        self.device = device
        self.shard = Shard()
        self.in_fp8 = False
        """Whether projections are to keep what they take as 8-bit floats."""
        self._dummy = not files
        self._prefix = ""
        self._change: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor
        self._taken: dict[str, int] = {}  # with their bytes
        self._shapes: dict[str, tuple[Size, ...]] = {}
        self._stored: dict[str, tuple[safe_open, str]] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise StartError(f"{path} is damaged ({error}). Download it again.") from None
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name = stored
                for old, new in renames:
                    name = re.sub(old, new, name)
                if name in self._stored and self._stored[name][1] != stored:
                    raise StartError(f"The checkpoint has one weight twice: as {self._stored[name][1]} and {stored}.")
                self._stored[name] = (file, stored)
        self.skip_all(quantised.UNUSED)

    def under(self, prefix: str) -> "Weights":
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{prefix}."
        return part

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> "Weights":
        """The same weights, each passed through `change` with its whole name as it is taken."""
        part = copy.copy(self)
        part._change = change
        return part

    def split(self, shard: Shard) -> "Weights":
        """The same weights, for blocks that ask `shard` to cut their sizes."""
        part = copy.copy(self)
        part.shard = shard
        return part

    def shape_of(self, name: str) -> tuple[Size, ...]:
        """As it was taken, with its cuts."""
        return self._shapes[self._prefix + name]

    def has(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored. Empty if it is not there."""
        file, stored = self._stored.get(self._prefix + name, (None, ""))
        return tuple(file.get_slice(stored).get_shape()) if file else ()

    def take(self, name: str, *shape: Size) -> Tensor:
        """Of an axis that is cut, only this rank's share is read."""
        name = self._prefix + name
        self._taken[name], self._shapes[name] = math.prod(map(int, shape)) * self.dtype.itemsize, shape
        return self._change(name, self._read(name, shape))

    def _read(self, name: str, sizes: tuple[Size, ...]) -> Tensor:
        shape = whole_shape(sizes)
        if self.device.type == "meta":
            return torch.empty([int(size) for size in sizes], dtype=self.dtype, device=self.device)
        if self._dummy:
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            tensor = torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, 0.02, generator=generator)
            return share_of(tensor, *sizes) + (len(shape) == 1 and name.endswith("weight"))
        if name not in self._stored:
            raise StartError(f"The checkpoint lacks the weight {name}, which its config calls for.")
        file, stored = self._stored[name]
        tensor = file.get_tensor(stored)  # mapped, not yet read
        if tensor.shape != shape:
            raise StartError(f"The weight {stored} has shape {tuple(tensor.shape)}, but the config calls for {shape}.")
        return share_of(self._widen(name, tensor), *sizes).to(self.device).to(self.dtype)

    def _widen(self, name: str, tensor: Tensor) -> Tensor:
        """Before it is cut, since a rank's share need not end where a block of scales does."""
        if tensor.dtype != torch.float8_e4m3fn:
            return tensor
        for scales in (name + suffix for suffix in quantised.SCALES if name + suffix in self._stored):
            self._taken[scales] = 0
            file, stored = self._stored[scales]
            return quantised.widen(name, tensor.to(self.device), file.get_tensor(stored).to(self.device))
        raise StartError(f"The checkpoint lacks the scales of its 8-bit weight {name}.")

    def skip(self, *names: str) -> None:
        """These may be there, as copies of others or as leftovers of training."""
        for name in names:
            self._taken.setdefault(self._prefix + name, 0)

    def skip_all(self, names: str) -> None:
        """The weights whose names, from here on, start as this regular expression: parts that serving never runs."""
        pattern = re.compile(f"{re.escape(self._prefix)}(?:{names})")
        self.skip(*(name.removeprefix(self._prefix) for name in self._stored if pattern.match(name)))

    def kept_in_fp8(self, *names: str) -> None:
        for name in names:
            self._taken[self._prefix + name] //= self.dtype.itemsize

    def bytes_taken(self) -> int:
        return sum(self._taken.values())

    def check_all_taken(self, names: str) -> None:
        """Of those that match the regular expression."""
        if left := sorted(name for name in self._stored.keys() - self._taken.keys() if re.match(names, name)):
            raise StartError(
                f"The checkpoint has {len(left)} weights that its config has no place for, such as {left[0]}."
            )

    def digest(self) -> str:
        """Of every tensor's name, shape, and first and last rows: enough to tell two trainings apart, and quick."""
        if self._dummy:
            return f"dummy on {self.device.type}"
        digest = hashlib.sha256()
        for name, (file, stored) in sorted(self._stored.items()):
            tensor = file.get_slice(stored)
            digest.update(f"{name}{tensor.get_shape()}".encode())
            for row in (tensor[:1], tensor[-1:]) if tensor.get_shape() else (file.get_tensor(stored),):
                digest.update(row.flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]
