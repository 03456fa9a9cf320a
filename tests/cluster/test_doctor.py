"""Transports, and what `tercet doctor` says of a host."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tercet import doctor
from tercet.cluster import Host, checks, memory, transports
from tercet.cluster.addresses import ANY_PORT
from tercet_common.errors import StartError
from tercet_common.settings import Settings
from tercet_core import lanes
from tests.support.hosts import free_port
from tests.support.models import model_folder


def add_card(root, number, state="4: ACTIVE", given=True):
    files = {
        f"sys/class/infiniband_verbs/uverbs{number}/ibdev": f"mlx5_{number}",
        f"sys/class/infiniband/mlx5_{number}/ports/1/state": state,
        f"dev/infiniband/uverbs{number}" if given else "dev/null": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def faults(findings):
    return " ".join(text for level, text in findings if level == "FIX")


def test_only_rdma_ports_that_are_up_and_given_to_this_process_are_used(tmp_path):
    add_card(tmp_path, 0, given=False)
    add_card(tmp_path, 1, "1: DOWN")
    assert "/dev/infiniband" in faults(doctor.Doctor(Settings(model=""), tmp_path).rdma())
    add_card(tmp_path, 2)
    assert transports.rdma_ports(tmp_path) == ["mlx5_2:1"]


def test_ucx_gets_rdma_only_once_the_cluster_leaves_loopback(monkeypatch):
    cards = {"docker0": [SimpleNamespace(address="172.17.0.1")], "eth1": [SimpleNamespace(address="192.0.2.7")]}
    monkeypatch.setattr(transports.psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(transports, "rdma_ports", lambda: ["mlx5_0:1"])
    assert transports.environment("127.0.0.1", ANY_PORT)["UCX_NET_DEVICES"] == "lo"
    variables = transports.environment("192.0.2.7", range(7200, 7300))
    assert (variables["UCX_NET_DEVICES"], variables["UCX_TCP_PORT_RANGE"]) == ("mlx5_0:1,eth1", "7200-7299")


@pytest.mark.parametrize(
    ("rows", "transport"),
    [
        (["0..inf | zero-copy | cuda_ipc/cuda"], "cuda-ipc"),
        (["1..64 | software emulation | tcp/eth0", "65..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1/path0"], "rdma"),
        (["1..inf | software emulation | dc_mlx5/mlx5_0:1"], "rdma-staged"),
        (["0..inf | software emulation | tcp/eth0"], "tcp"),
    ],
)
def test_a_gpus_transport_is_that_of_its_large_reads_into_gpu_memory(rows, transport, caplog):
    def table(memory, rows):
        title = f"remote memory read by ucp_get*(multi) into {memory}"
        return [f"[1.5] [host:9:0]   | {line} |\n" for line in (title, "Range | Description | Config", *rows)]

    found, warning = lanes.Lanes(), "[1.5] [host:9:0]   sys.c:1  UCX  WARN  out of luck\n"
    stamps = table("host memory from host", ["0..inf | zero-copy | cma/memory"])
    found.read([*table("cuda/GPU0 from cuda/dev[1]", rows), warning, *stamps])
    assert (found.transport, caplog.messages) == (transport, ["WARN  out of luck"])


def test_bandwidth_counts_neither_idle_time_nor_overlapping_reads_twice(monkeypatch):
    meter, ends = lanes.Meter(), iter([11, 12, 101])
    monkeypatch.setattr(lanes, "time", SimpleNamespace(monotonic=lambda: next(ends)))
    for asked in (10, 10, 100):
        meter.add(500, asked)
    assert meter.bytes_a_second == pytest.approx(500)


def test_a_gpu_that_cuda_does_not_find_and_a_small_shared_memory_are_faults(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(memory, "free_on_gpus", list)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << (26 if "shm" in str(path) else 40))
    )
    host = doctor.Doctor(Settings(model=""), tmp_path)
    assert "nvidia-smi" in faults(host.gpus())
    assert "--shm-size" in faults(host.memory())


def test_a_worker_that_was_given_a_gpu_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(memory, "free_on_gpus", list)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "GPU-5e0c")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    host = Host(Settings(model=str(model_folder("llama"))), "worker", "d")
    with pytest.raises(StartError, match="runtimeClassName"):
        host._plan(host._workers())
    with pytest.raises(StartError, match="runtimeClassName"):
        list(doctor.Doctor(host.settings).gpus())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [seat.gpu for seat in host._plan(host._workers()).seats] == [None]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=tercet"]
    for name in "ab":
        made = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(["openssl", "req", "-x509", *kind, *made], cwd=folder, check=True, capture_output=True)
    (folder / "good.jinja").write_text("{{ messages }}")
    (folder / "bad.jinja").write_text("{% if %}")
    (folder / "beside.py").write_text("def keep(input_ids, scores): pass")
    return folder


@pytest.fixture
def diagnose(files, monkeypatch):
    """The faults that the doctor finds in settings, without its look at the hardware."""
    monkeypatch.chdir(files)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for check in "gpus", "rdma", "transfer", "memory":
        monkeypatch.setattr(doctor.Doctor, check, lambda self: ())
    return lambda **values: faults(each for _, each in doctor.Doctor(Settings(model="", **values)).findings())


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ({"chat_template": "nowhere"}, "no file nowhere"),
        ({"image_folder": "nowhere"}, "no folder nowhere"),
        ({"tls_cert": "a.pem"}, "needs both"),
        ({"tls_cert": "a.pem", "tls_key": "b.key"}, "belongs to --tls-cert"),
        ({"tls_cert": "a.key", "tls_key": "a.key"}, "must be a PEM certificate"),
        ({"port": 9, "grpc_port": 9}, "both 9"),
        ({"workers": "e,p"}, "no decode worker"),
    ],
)
def test_the_doctor_finds_what_serve_refuses_in_the_same_words(diagnose, values, says):
    with pytest.raises(StartError, match=says) as refused:
        Host(Settings(model="m", **values), "serve")._check()
    assert diagnose(**values) == str(refused.value)


def test_the_doctor_loads_the_template_and_the_processors(diagnose):
    good = {"chat_template": "good.jinja", "logits_processor": {"a": "beside:keep"}}
    assert not diagnose(tls_cert="a.pem", tls_key="a.key", **good)
    assert "error in line 1" in diagnose(chat_template="bad.jinja")
    assert "No module named 'nowhere'" in diagnose(logits_processor={"a": "nowhere:keep"})


def test_a_worker_needs_none_of_the_files_of_a_shared_config():
    shared = {"tls_cert": "no", "tls_key": "no", "chat_template": "no", "image_folder": "no"}
    assert not list(checks.faults(Settings(model="m", **shared), router=False, gateway=False))


def test_an_absent_head_and_a_model_without_weights_are_faults(tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    host = doctor.Doctor(Settings(model=str(folder), ray_address=f"127.0.0.1:{free_port()}"))
    assert "tercet head" in faults(host.head())
    assert not faults(host.model())
    (folder / "model.safetensors").unlink()
    assert "no safetensors" in faults(host.model())


def test_a_model_is_not_too_large_for_a_gpu_that_its_own_worker_fills(monkeypatch):
    import torch

    gpu = SimpleNamespace(name="H100", total_memory=80 << 30, major=9)
    host = doctor.Doctor(Settings(model=str(model_folder("llama"))))
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_on_gpus", lambda: [1024])
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_properties", lambda number: gpu)
        assert "Another process" in next(host.gpus()).text
    assert not faults(host.model())


@pytest.mark.chaos
def test_the_command_reads_over_nixl_and_fails_for_a_model_that_cannot_be_served(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Odd"], "model_type": "odd"}))
    command = [sys.executable, "-m", "tercet", "doctor", tmp_path]
    environment = os.environ | {"UCX_TLS": "tcp", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "over tcp, at" in done.stdout and "FIX  model" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1
