"""However `tercet serve` ends, it leaves nothing behind."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

import tercet
from tercet.cluster.messages import Order
from tercet.cluster.supervisor import Supervisor
from tercet_common.settings import Settings
from tests.support.models import model_folder
from tests.support.programs import unavailable

pytestmark = pytest.mark.crowd


class Command:
    """`tercet serve`, and every process and file that it has been seen to have."""

    def __init__(self, stack, log, *arguments, under=()):
        command = [*under, sys.executable, "-m", "tercet", "serve", "--port", "0", "--grpc-port", "0", *arguments]
        output = stack.enter_context(log.open("w"))
        heed_ctrl_c = ["env", "--default-signal=INT"]  # a background job ignores it
        self.process = psutil.Popen([*heed_ctrl_c, *command], stdout=output, stderr=output, start_new_session=True)
        self.log, self.processes, self.files = log, {self.process}, set()
        stack.callback(self._kill)

    def watch_until(self, reached):
        deadline = time.monotonic() + 150
        while True:
            ended = self.process.poll() is not None
            self._look()
            if found := reached():
                return found
            assert not ended and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.25)

    def url(self):
        return self.watch_until(lambda: re.search(r"HTTP +(\S+)\n", self.log.read_text()))[1]

    def assert_nothing_left(self, seconds=0):
        deadline = time.monotonic() + seconds
        while left := [*filter(_alive, self.processes), *filter(os.path.exists, self.files)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
        assert len(self.processes) > 3 and self.files

    def _look(self):
        with contextlib.suppress(psutil.Error):
            self.processes.update(self.process.children(recursive=True))
        for process in self.processes:
            with contextlib.suppress(psutil.Error, OSError):
                self.files.update(re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text()))
                if "tercet.cluster" in process.cmdline():
                    self.files.add(process.cmdline()[-1])

    def _kill(self):
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: Command(stack, tmp_path / "log", *map(str, arguments), **options)


def stream(url, max_tokens):
    body = {"prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    return urllib.request.urlopen(request, timeout=120)


def tokens_in(response):
    *_, usage, done = [line for line in response if line.strip()]
    assert done.strip() == b"data: [DONE]"
    return json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"]


def test_sigterm_lets_an_accepted_request_finish(serve):
    command = serve(model_folder("llama"), "--workers", "e,p,d", "--drain-timeout", 120)
    with stream(command.url(), 600) as response:
        command.process.terminate()
        assert tokens_in(response) == 600
    assert command.process.wait(60) == 0
    assert "workers  p on" in command.log.read_text(), "A model with nothing to encode starts no encoder."
    command.assert_nothing_left()


def test_killing_the_command_ends_the_cluster(serve):
    command = serve(model_folder("idefics3"))
    command.url()
    command.process.kill()
    command.assert_nothing_left(30)


@pytest.mark.parametrize("processes", [4, 9])
def test_ctrl_c_during_the_start_leaves_nothing(serve, processes):
    command = serve(model_folder("llama"))
    command.watch_until(lambda: len(command.processes) >= processes)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.process.wait(60) == 130
    assert "Traceback" not in command.log.read_text()
    command.assert_nothing_left()


def test_a_keeper_that_is_stopped_at_once_does_not_wait_for_the_ray_that_it_has_killed():
    supervisors = [Supervisor(Settings(model="m"), "serve", "secret") for _ in range(6)]
    for supervisor in supervisors:
        supervisor.send(Order.STOP)
    deadline = time.monotonic() + 25  # Ray would wait for 30 s
    assert all(supervisor.wait(deadline - time.monotonic()) for supervisor in supervisors)


def test_a_failed_start_names_its_cause_and_leaves_nothing(serve, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Odd"], "model_type": "odd"}))
    command = serve(folder)
    command.watch_until(lambda: command.process.poll() is not None)
    assert command.process.returncode == 1
    assert re.search(r"\ntercet: .*odd", command.log.read_text(), re.IGNORECASE), command.log.read_text()
    command.assert_nothing_left()


def test_the_cluster_speaks_to_loopback_alone_and_ctrl_c_ends_it(serve, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect"]
    if not shutil.which("strace") or subprocess.run([*strace, "true"]).returncode:
        unavailable("strace does not work here")
    command = serve(model_folder("llama"), "--workers", "p,d", under=strace)
    with stream(command.url(), 4) as response:
        assert tokens_in(response) == 4
    sockets = [s for process in filter(_alive, command.processes) for s in process.net_connections()]
    listening = [s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == psutil.CONN_LISTEN]
    command.process.children()[0].send_signal(signal.SIGINT)
    assert command.process.wait(60) == 130
    command.assert_nothing_left()
    called = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text())
    assert (
        called
        and listening
        and [host for host in called + listening if not ipaddress.ip_address(host).is_loopback] == []
    )


def test_serve_gives_a_client_and_workers_get_the_users_environment(tmp_path, monkeypatch):
    (tmp_path / "telltale.py").write_text(
        "import json, os\n"
        f"json.dump(dict(os.environ), open({str(tmp_path / 'seen.json')!r}, 'w'))\n"
        "def process(req_id, logits, token_ids, stream_ptr): pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    handler, children = signal.getsignal(signal.SIGTERM), set(psutil.Process().children())
    with tercet.serve(model_folder("llama"), api_key="key", logits_processor={"t": "telltale:process"}) as client:
        assert client.complete("Hi", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
    seen = json.loads((tmp_path / "seen.json").read_text())
    for variable in ("HOME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        assert seen.get(variable) == os.environ.get(variable)
    assert seen["UCX_NET_DEVICES"] == os.environ.get("UCX_NET_DEVICES", "lo")
    assert signal.getsignal(signal.SIGTERM) == handler and set(psutil.Process().children()) == children
