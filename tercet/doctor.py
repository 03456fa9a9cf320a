"""What `tercet doctor` looks at on this host. Each check gives findings, and a fault says how to mend it."""

import asyncio
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from rich.filesize import decimal

from tercet.cluster import checks, memory, transports
from tercet.cluster.addresses import address_towards, bind, host_of
from tercet.cluster.download import fetch_model, weights_to_fetch
from tercet.cluster.plan import CPU_SHARE, GPU_SHARE
from tercet_common import secret
from tercet_common.errors import TercetError
from tercet_common.settings import Settings
from tercet_common.spec import parse_spec

_SHARED_MEMORY_BYTES = 512 << 20
_TEMP_BYTES = 256 << 20
_TRIAL_SECONDS = 240
_SLOW_FIXES = {
    "tcp": "Unset UCX_TLS, and let the workers see each other's GPUs (one container, or one PID and IPC namespace).",
    "shm-staged": "The GPUs lack peer access: see `nvidia-smi topo -p2p r`. Prefer a joint pd worker on this host.",
    "rdma-staged": "GPUDirect RDMA is off. Load nvidia-peermem, or use NVIDIA's open kernel driver, which has dma-buf.",
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "FIX"]
    text: str


class Doctor:
    def __init__(self, settings: Settings, root: Path = Path("/")) -> None:
        """`root` holds /dev and /sys."""
        self._settings, self._root = settings, root
        self._gpus: list[int] = []
        self._address = settings.node_address or "127.0.0.1"

    def findings(self) -> Iterator[tuple[str, Finding]]:
        for check in (
            self.settings,
            self.plugins,
            self.gpus,
            self.head,
            self.rdma,
            self.transfer,
            self.memory,
            self.model,
        ):
            try:
                yield from ((check.__name__, finding) for finding in check())
            except (TercetError, OSError) as error:
                yield check.__name__, Finding("FIX", str(error))

    def settings(self) -> Iterator[Finding]:
        faults = [Finding("FIX", str(fault)) for fault in checks.faults(self._settings)]
        try:
            bind(self._settings.host, 0).close()
        except OSError:
            faults.append(Finding("FIX", f"This host does not have the address {self._settings.host}. Correct --host."))
        yield from faults or [Finding("ok", "They agree with each other, and their files are here.")]

    def plugins(self) -> Iterator[Finding]:
        """Loads the user's own code, as the router and a decode worker do."""
        settings = self._settings
        if settings.chat_template and os.path.isfile(settings.chat_template):
            from tercet_router.template import ChatTemplate, find_template

            ChatTemplate(find_template(settings, Path(), None) or "", {})
            yield Finding("ok", f"The chat template {settings.chat_template} compiles.")
        if settings.logits_processor:
            from tercet_decode.processors import load_processors

            sys.path.append(os.getcwd())
            yield Finding("ok", f"The logits processors load: {', '.join(load_processors(settings.logits_processor))}.")

    def gpus(self) -> Iterator[Finding]:
        self._gpus = memory.free_on_gpus()
        if not self._gpus:
            checks.check_no_gpu_was_given()
            if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(self._root.glob("dev/nvidia[0-9]*")):
                fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs NVIDIA's container toolkit."
                yield Finding("FIX", f"This host has a GPU, but CUDA finds none. {fix}")
            else:
                yield Finding("note", "CUDA finds no GPU, so workers will run on the CPU.")
            return
        import torch

        if not torch.cuda.is_available():
            fix = "Install a CUDA build of torch that this driver supports, or a newer driver."
            yield Finding(
                "FIX", f"The driver has {len(self._gpus)} GPUs, but torch {torch.__version__} has none. {fix}"
            )
            return
        for number, free in enumerate(self._gpus):
            gpu = torch.cuda.get_device_properties(number)
            self._gpus[number] = gpu.total_memory  # what the model must fit: its own worker may be what fills it
            text = f"{number}: {gpu.name}, {decimal(free)} of {decimal(gpu.total_memory)} free."
            if gpu.major < 8:
                yield Finding("FIX", f"{text} It lacks bfloat16: use an Ampere or later GPU.")
            elif free < 0.8 * gpu.total_memory:
                yield Finding("note", f"{text} Another process uses it, which leaves a smaller KV pool.")
            else:
                yield Finding("ok", text)
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            yield Finding("FIX", "Triton builds its launchers with a C compiler. Install gcc, or set CC.")

    def head(self) -> Iterator[Finding]:
        if self._settings.node_address:
            secret.require(self._address)
            try:
                bind(self._address, 0).close()
            except OSError:
                yield Finding("FIX", f"This host does not have the address {self._address}. Correct --node-address.")
        if not (head := self._settings.ray_address):
            return
        from tercet.cluster.directory import Directory, HeadAway

        secret.require(host_of(head))
        try:
            asyncio.run(Directory(self._settings, head).check_secret())
        except HeadAway as error:
            yield Finding("FIX", f"No head answers at {head}. Start `tercet head`, and open its port. ({error})")
        else:
            self._address = self._settings.node_address or address_towards(head)
            yield Finding("ok", f"The head at {head} lets this host in, as {self._address}.")

    def rdma(self) -> Iterator[Finding]:
        ports, locked = transports.rdma_ports(self._root), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        cards = sorted(path.name for path in self._root.glob("sys/class/infiniband/*"))
        if not cards:
            yield Finding("note", "There is no RDMA device, so reads from other hosts will use TCP.")
        elif not ports:
            fix = "Bring a port up (see `ibstat`); in a container, also pass /dev/infiniband in."
            yield Finding("FIX", f"{', '.join(cards)} has no active port that this process can open. {fix}")
        elif locked != resource.RLIM_INFINITY and not _may_lock_memory():
            fix = "Set `ulimit -l unlimited`, or give the container the capability IPC_LOCK."
            yield Finding("FIX", f"RDMA must lock memory, and only {decimal(locked)} may be locked. {fix}")
        else:
            yield Finding("ok", f"Active ports: {', '.join(ports)}.")

    def transfer(self) -> Iterator[Finding]:
        command = [sys.executable, "-P", "-m", "tercet.cluster.trial", self._address]
        try:
            trial = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_SECONDS, check=True)
        except subprocess.SubprocessError as error:
            cause = str(getattr(error, "stderr", None) or "It did not finish.").strip().splitlines()[-1]
            yield Finding("FIX", f"NIXL cannot read from another process. Check the UCX_ variables. {cause}")
            return
        found = json.loads(trial.stdout.splitlines()[-1])
        transport, speed = found["transport"] or "an unknown transport", decimal(int(found["bandwidth"]))
        text = f"NIXL reads {'GPU' if found['on_gpu'] else 'host'} memory on this host over {transport}, at {speed}/s."
        if not found["intact"]:
            yield Finding("FIX", f"{text} The bytes arrive changed: turn off PCIe ACS or the IOMMU's translation.")
        elif found["on_gpu"] and transport in _SLOW_FIXES:
            yield Finding("FIX", f"{text} {_SLOW_FIXES[transport]}")
        else:
            yield Finding("ok", text)

    def memory(self) -> Iterator[Finding]:
        shared, temp = self._root / "dev/shm", tempfile.gettempdir()
        if (free := shutil.disk_usage(shared).free) < _SHARED_MEMORY_BYTES:
            fix = "NCCL and UCX need more: use `docker run --shm-size 1g`, or mount a Memory emptyDir there."
            yield Finding("FIX", f"/dev/shm has {decimal(free)} free. {fix}")
        else:
            yield Finding("ok", f"/dev/shm has {decimal(free)} free.")
        if (free := shutil.disk_usage(temp).free) < _TEMP_BYTES:
            yield Finding("FIX", f"{temp} has {decimal(free)} free, too little for Ray's folder. Set TMPDIR.")

    def model(self) -> Iterator[Finding]:
        settings = self._settings
        if not settings.model:
            yield Finding("note", "Name a MODEL to check that it can be fetched and served.")
            return
        from tercet.compose import check_model

        folder = fetch_model(settings, lambda line: None, weights=False)
        workers = parse_spec(settings.workers or "pd", settings.tensor_parallel)
        sizes = {worker.ranks for worker in workers if worker.roles != "e"}
        check_model(settings, folder, sizes)
        yield Finding("ok", f"Tercet can serve {settings.model}.")
        if self._gpus and max(sizes) > len(self._gpus):
            yield Finding("FIX", f"{max(sizes)} ranks need as many GPUs on one host. Lower --tensor-parallel.")
        if settings.load_format == "dummy":
            return
        lacking = weights_to_fetch(settings, folder)
        size = lacking + sum(file.stat().st_size for file in folder.rglob("model*.safetensors"))
        if not size:
            yield Finding("FIX", f"{settings.model} has no safetensors weights. Save it with transformers.")
        elif lacking and (not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < lacking):
            yield Finding("FIX", f"{decimal(lacking)} of weights cannot be written to {folder}. Set HF_HOME.")
        else:
            yield Finding("ok", f"Its weights take {decimal(size)}, of which {decimal(lacking)} are yet to be fetched.")
        room = sum(sorted(self._gpus)[-min(sizes) :]) * GPU_SHARE if self._gpus else memory.free_on_host() * CPU_SHARE
        if size > room:
            fix = "Raise --tensor-parallel, or use --quantization fp8." if self._gpus else "Use a smaller model."
            level: Literal["note", "FIX"] = "note" if settings.quantization and size < 2 * room else "FIX"
            yield Finding(level, f"As stored, they do not fit the {decimal(int(room))} that a worker can have. {fix}")


def _may_lock_memory() -> bool:
    """Whether this process has CAP_IPC_LOCK, which lifts the limit."""
    status = dict(line.partition(":")[::2] for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["CapEff"], 16) >> 14 & 1)
