"""The API key and TLS, on a whole cluster."""

import json
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

import tercet
from tercet.cluster import Cluster
from tercet_common import errors
from tests.support.served import Setup


def test_the_key_and_tls_guard_http_and_grpc_alike(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=tercet"]
    command = ["openssl", "req", "-x509", *kind, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)

    with Cluster(Setup("llama", api_key="secret\n", tls_cert=str(cert), tls_key=str(key)).settings()) as cluster:

        def post(api_key):
            body = json.dumps({"prompt": "Once", "max_tokens": 8, "temperature": 0}).encode()
            headers = {"Authorization": f"Bearer {api_key}"}
            request = urllib.request.Request(f"{cluster.http_url}/v1/completions", body, headers)
            with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=cert)) as reply:
                return json.load(reply)["choices"][0]["text"]

        def call(**access):
            with tercet.Client(cluster.grpc_address, **access) as client:
                return client.complete("Once", max_tokens=8).text

        assert cluster.http_url.startswith("https://")
        assert post("secret") == call(api_key="secret\n", tls=cert) != ""
        with pytest.raises(urllib.error.HTTPError, match="401") as refused:
            post("wrong")
        refused.value.close()
        with pytest.raises(errors.UnauthenticatedError):
            call(api_key="wrong", tls=cert)
        with pytest.raises(errors.UnavailableError):
            call(api_key="secret")
