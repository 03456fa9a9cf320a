"""etcd, kube-apiserver and kube-controller-manager on loopback. With no node, pods are admitted but never run."""

import contextlib
import json
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.chart import helm
from tests.support.programs import program

_CONTROLLERS = "deployment,replicaset,garbagecollector,serviceaccount,pvc-protection"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Not so within {seconds} s."
        time.sleep(0.1)
    return result


class ControlPlane:
    def __init__(self, folder, port):
        self.url, self.token = f"https://127.0.0.1:{port}", secrets.token_hex()
        self.certificate, self.kubeconfig = folder / "apiserver.crt", folder / "kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def helm(self, *words, **values):
        return helm(*words, values=values, kubeconfig=self.kubeconfig)

    def call(self, path, body=None, method=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=self.certificate)) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def all(self, namespace, resource, group=None):
        """By name. `group` is such as apps/v1."""
        items = self.call(f"{f'/apis/{group}' if group else '/api/v1'}/namespaces/{namespace}/{resource}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def namespace(self, name, security):
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        eventually(lambda: self.all(name, "serviceaccounts"))
        return name


@contextlib.contextmanager
def control_plane(folder):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        client, peer, port = (each.getsockname()[1] for each in sockets)
    plane, key = ControlPlane(folder, port), folder / "accounts.key"
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key.write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*form))
    (folder / "tokens.csv").write_text(f"{plane.token},test,test,system:masters\n")

    def start(name, **flags):
        command = [program(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        log = stack.enter_context((folder / f"{name}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
        stack.callback(process.kill)
        return process

    def ready():
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        with contextlib.suppress(OSError):
            return plane.call("/api/v1/namespaces/default")

    with contextlib.ExitStack() as stack:
        clients, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # it refuses a loopback address
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=plane.url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
        )
        eventually(ready, 120)
        start(
            "kube-controller-manager",
            kubeconfig=plane.kubeconfig,
            controllers=_CONTROLLERS,
            secure_port=0,
            leader_elect="false",
            kube_api_qps=200,
            flex_volume_plugin_dir=folder / "plugins",
        )
        yield plane
