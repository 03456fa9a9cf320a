"""Runs a chart's pods on this machine, as a kubelet would, on a network that leads nowhere else.

Each pod has its own network, process and mount namespaces, its manifest's user, command, variables and volumes, and a
read-only root. This interpreter and this checkout stand in for the image, and /etc/hosts for the cluster's DNS.
"""

import base64
import contextlib
import ctypes
import http.client
import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.chart import expand, selects
from tests.support.programs import program, unavailable

_SUBNET = "10.244.0"
_CLONE_NEWNET = 0x40000000
_ROOT = Path(__file__).parents[2]
_UNITS = {"Mi": 1 << 20, "Gi": 1 << 30}
_CONTAINERS_SHM = 64 << 20


def _ip(*words):
    return subprocess.run([program("ip"), *words], check=True, capture_output=True, text=True).stdout


class Network:
    """A bridge in a namespace of its own. The test reaches the pods from the threads of `pool`, which live there."""

    def __init__(self, stack, folder, manifests):
        self.stack, self.folder, self.manifests, self.pods = stack, folder, manifests, []
        self.name, self._numbers = f"tercet-{secrets.token_hex(4)}", itertools.count(2)
        try:
            self._add_namespace(self.name)
            self.ip("link", "add", "switch", "type", "bridge")
            self.ip("link", "add", "trial", "type", "veth", "peer", "name", "peer")
            trial = [program("bwrap"), "--unshare-user", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc"]
            subprocess.run([*trial, "true"], check=True, capture_output=True, text=True)
        except subprocess.CalledProcessError as error:
            unavailable(f"Namespaces cannot be made here (it takes root): {error.stderr.strip()}")
        self.ip("address", "add", f"{_SUBNET}.1/24", "dev", "switch")
        self.ip("link", "set", "switch", "address", "02:00:00:00:00:01", "up")
        self.pool = stack.enter_context(ThreadPoolExecutor(16, initializer=self._enter))

        self.etc, self.bin = folder / "etc", folder / "bin"
        self.etc.mkdir(), self.bin.mkdir()
        (self.etc / "host.conf").write_text("multi on\n")  # or a name would have only its first address
        (self.etc / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        for name, arguments in (("python", ""), ("tercet", "-m tercet")):
            script = f'#!/bin/sh\nPYTHONPATH="{os.pathsep.join(_import_path())}:$PYTHONPATH" '
            (self.bin / name).write_text(f'{script} exec "{sys.executable}" {arguments} "$@"\n')
            (self.bin / name).chmod(0o755)

    def ip(self, *words):
        return _ip("-netns", self.name, *words)

    def start(self, component):
        """One more pod of a Deployment."""
        pod = self.add(self.manifests.templates()[component])
        pod.start(*pod.spec["containers"])
        return pod

    def add(self, template):
        number = next(self._numbers)
        pod = Pod(self, template, number)
        self._add_namespace(pod.namespace)
        self.ip("link", "add", pod.link, "type", "veth", "peer", "name", "eth0", "netns", pod.namespace)
        self.ip("link", "set", pod.link, "master", "switch", "up")
        _ip("-netns", pod.namespace, "address", "add", f"{pod.address}/24", "dev", "eth0")
        _ip("-netns", pod.namespace, "link", "set", "eth0", "up")
        self.stack.callback(pod.kill)
        self.pods.append(pod)
        self.publish()
        return pod

    def of(self, component):
        return [pod for pod in self.pods if pod.component == component]

    def publish(self):
        """A Service's name stands for its pods' addresses, as a headless one's does."""
        lines = ["127.0.0.1 localhost"]
        for name, service in self.manifests.all("Service").items():
            for pod in self.pods:
                listed = pod.was_ready or service["spec"].get("publishNotReadyAddresses")
                if listed and selects(service["spec"]["selector"], pod.labels):
                    lines.append(f"{pod.address} {name}.{service['metadata']['namespace']}.svc")
        lines += [f"{pod.address} {pod.name}" for pod in self.pods]  # last, or gRPC finds one address for a Service
        with open(os.open(self.etc / "hosts", os.O_WRONLY | os.O_CREAT), "w") as hosts:  # never empty, for its readers
            hosts.write("\n".join(lines).ljust(8191) + "\n")

    def wait(self, condition, seconds=200):
        """Meanwhile no pod may exit by itself."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            for pod in self.pods:
                assert not pod.process or pod.process.poll() is None, f"{pod.name} has exited:\n{pod.logs()}"
            assert time.monotonic() < deadline, f"Not so within {seconds} s."
            time.sleep(0.2)
        return result

    def wait_until_ready(self):
        for pod in self.pods:
            self.wait(lambda pod=pod: pod.probe("startupProbe") and pod.probe("readinessProbe"))
            assert pod.probe("livenessProbe")
            pod.was_ready = True
        self.publish()

    def _add_namespace(self, name):
        _ip("netns", "add", name)
        self.stack.callback(_ip, "netns", "delete", name)
        _ip("-netns", name, "link", "set", "lo", "up")

    def _enter(self):
        with open(f"/run/netns/{self.name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Pod:
    def __init__(self, network, template, number):
        self.network, self.spec, self.labels = network, template["spec"], template["metadata"]["labels"]
        self.component = self.labels["app.kubernetes.io/component"]
        self.name, self.namespace = f"{self.component}-{number}", f"{network.name}-{number}"
        self.address, self.link = f"{_SUBNET}.{number}", f"pod{number}"
        self.folder, self.process, self.was_ready = network.folder / self.name, None, False
        self.folder.mkdir()

    def start(self, container):
        self.container, user = container, self.spec["securityContext"]
        variables = {"PATH": f"{self.network.bin}:/usr/bin:/bin", "PYTHONUNBUFFERED": "1"} | self._variables(container)
        system = (
            "/usr",
            "/bin",
            "/sbin",
            "/lib",
            "/lib64",
            "/sys",
            "/etc/ld.so.cache",
            "/etc/alternatives",
            "/etc/ssl",
        )
        options = [
            *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1", "--die-with-parent"),
            *("--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--hostname", self.name, "--chdir", "/"),
            *("--proc", "/proc", "--dev", "/dev", "--size", _CONTAINERS_SHM, "--tmpfs", "/dev/shm"),
            *(word for mount in container.get("volumeMounts", []) for word in self._mount(mount)),
            *(word for file in self.network.etc.iterdir() for word in ("--ro-bind", file, f"/etc/{file.name}")),
        ]
        for path in sorted({*system, sys.prefix, sys.base_prefix, str(self.network.bin), *_import_path()}):
            options += ["--ro-bind-try", path, path]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            options += ["--remount-ro", "/"]
        words = [expand(word, variables) for word in container["command"] + container.get("args", [])]
        command = [program("ip"), "netns", "exec", self.namespace, program("bwrap"), *map(str, options), *words]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def run(self):
        """Its containers, one after the other, each of which must succeed. Returns their output."""
        for container in self.spec.get("initContainers", []) + self.spec["containers"]:
            self.start(container)
            assert self.process.wait(200) == 0, self.logs()
        self.kill()
        return self.logs()

    def delete(self):
        """As Kubernetes does, but without the preStop pause. Returns the exit status."""
        self._unlist()
        [first] = psutil.Process(self.process.pid).children()
        first.send_signal(signal.SIGTERM)
        return self.process.wait(self.spec["terminationGracePeriodSeconds"])

    def kill(self):
        self._unlist()
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def cut_off(self):
        """Packets vanish, and neither end is told."""
        self.network.ip("link", "set", self.link, "nomaster")
        try:
            yield
        finally:
            self.network.ip("link", "set", self.link, "master", "switch")

    @contextlib.contextmanager
    def cut_off_from(self, other):
        """Both still reach every other pod."""

        def isolate(state):
            for pod in (self, other):
                self.network.ip("link", "set", pod.link, "type", "bridge_slave", "isolated", state)

        isolate("on")
        try:
            yield
        finally:
            isolate("off")

    def bytes_received(self):
        [link] = json.loads(self.network.ip("-json", "-statistics", "link", "show", self.link))
        return link["stats64"]["tx"]["bytes"]

    def call(self, port, path, body=None, headers=None, timeout=200):
        """HTTP to one of its named ports. Returns the status and the text."""
        [number] = [each["containerPort"] for each in self.container["ports"] if each["name"] == port]

        def exchange():
            with contextlib.closing(http.client.HTTPConnection(self.address, number, timeout)) as connection:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers or {})
                reply = connection.getresponse()
                return reply.status, reply.read().decode()

        return self.network.pool.submit(exchange).result()

    def probe(self, kind):
        probe = self.container[kind]["httpGet"]
        with contextlib.suppress(OSError):
            return self.call(probe["port"], probe["path"], timeout=10)[0] == 200
        return False

    def logs(self):
        return (self.folder / "log").read_text(errors="replace")

    def _unlist(self):
        if self in self.network.pods:
            self.network.pods.remove(self)
            self.network.publish()

    def _variables(self, container):
        variables = {}
        for each in container["env"]:
            match each:
                case {"value": text}:
                    value = expand(text, variables)
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = self.address
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = base64.b64decode(self.network.manifests.all("Secret")[name]["data"][key]).decode()
                case _:
                    raise NotImplementedError(each)
            variables[each["name"]] = value
        return variables

    def _mount(self, mount):
        [volume] = [each for each in self.spec["volumes"] if each["name"] == mount["name"]]
        source = self.folder / mount["name"]
        source.mkdir()
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return "--size", int(size[:-2]) * _UNITS[size[-2:]], "--tmpfs", mount["mountPath"]
            case {"configMap": {"name": name}}:
                for file, text in self.network.manifests.all("ConfigMap")[name]["data"].items():
                    (source / file).write_text(text)
            case {"hostPath": {"path": path}}:
                source = path
            case _:
                assert volume["emptyDir"] == {}
        return "--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]


def _import_path():
    return [str(_ROOT), *(path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)]
