"""The commands of a cluster on many hosts, each on a loopback address of its own."""

import contextlib
import itertools
import json
import os
import secrets
import socket
import sys
import time
import urllib.error
import urllib.request

import psutil

from tercet_common.settings import INTERNAL_PORTS


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def http(url, body=None):
    """The status and the text; 0 if nobody answers."""
    call = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(call, timeout=240) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


class Part:
    def __init__(self, stack, log, arguments, environment, address, ports, port):
        self.log, self.address, self.ports = log, address, ports
        self.probe_port, self.port = port + 1, port
        own = {"node-address": address, "internal-ports": ports[0], "probe-port": self.probe_port}
        own |= {"port": self.port, "grpc-port": self.port}
        flags = [f"--{name}={value}" for name, value in own.items()]
        output = stack.enter_context(log.open("w"))
        self.process = psutil.Popen(
            [sys.executable, "-m", "tercet", *map(str, arguments), *flags],
            env=environment,
            stdout=output,
            stderr=output,
        )
        stack.callback(self.kill)

    def probe(self, path):
        return http(f"http://{self.address}:{self.probe_port}{path}")

    def wait_for(self, path="/ready", status=200):
        deadline = time.monotonic() + 240
        while (answer := self.probe(path))[0] != status:
            assert self.process.poll() is None and time.monotonic() < deadline, (answer, self.log.read_text())
            time.sleep(0.1)
        return self

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def kill(self):
        """As when its machine is lost, but for the keeper, which is left to clear its folder."""
        with contextlib.suppress(psutil.NoSuchProcess):
            keepers = self.process.children()
            self.process.kill()
            self.process.wait()
            psutil.wait_procs(keepers, 10)


class Hosts:
    def __init__(self, stack, folder, **settings):
        self.secret = secrets.token_hex(16)
        self.environment = os.environ | {"TERCET_SECRET": self.secret}
        self.parts = []
        self._stack, self._folder, self._numbers = stack, folder, itertools.count(1)
        # Below the ports that the kernel hands out, and apart from those of the other process of this run.
        process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        self.ray_port = self._first_port = 10000 + (os.getppid() + process) % 8 * 2600
        self._config = folder / "config.yaml"
        shared = {"ray_address": f"127.0.0.1:{self.ray_port}", "ray_port": self.ray_port}
        self._config.write_text(json.dumps(shared | settings))

    def start(self, command, *flags, **variables):
        number = next(self._numbers)
        first = self._first_port + number * INTERNAL_PORTS
        address = "127.0.0.1" if command == "head" else f"127.0.0.{number + 1}"
        arguments, log = [command, "--config", self._config, *flags], self._folder / f"{number}-{command}.log"
        ports = range(first, first + INTERNAL_PORTS)
        port = self._first_port + 2 * number  # in block 0, which no host has
        self.parts.append(Part(self._stack, log, arguments, self.environment | variables, address, ports, port))
        return self.parts[-1]
