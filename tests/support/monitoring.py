"""A trace collector and a Prometheus, both on loopback."""

import contextlib
import json
import socket
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harm import until
from tests.support.programs import program

MONITORING = Path(__file__).parents[2] / "deploy" / "helm" / "tercet" / "monitoring"


def samples(text):
    """Keyed by the name and the labels' values, in the order of the labels' names."""
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return Counter({(each.name, *(value for _, value in sorted(each.labels.items()))): each.value for each in found})


class Collector(HTTPServer):
    """Takes OTLP over HTTP."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Export)
        self.url, self.received, self.spans = f"http://127.0.0.1:{self.server_port}", b"", []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def trace(self, trace_id):
        return sorted((span for span in self.spans if span.trace == trace_id), key=lambda span: span.start)


class _Export(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        self.server.received += (body := self.rfile.read(int(self.headers["content-length"])))
        self.server.spans += [
            SimpleNamespace(
                service=_attributes(group.resource)["service.name"],
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                failed=span.status.code == span.status.STATUS_CODE_ERROR,
                facts=_attributes(span),
            )
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read()}") from None

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def listening(self):
        with contextlib.suppress(OSError, AssertionError):
            return self.values("vector(1)")


@contextlib.contextmanager
def start_prometheus(folder, urls, key=None):
    """It scrapes each URL's /metrics every 2 s, which is also its timeout, and has the alert rules."""
    targets = {"targets": [url.partition("//")[2] for url in urls], "labels": {"namespace": "test"}}
    job = {"job_name": "tercet", "static_configs": [targets]} | ({"authorization": {"credentials": key}} if key else {})
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
    (folder / "prometheus.yaml").write_text(yaml.dump(config | {"rule_files": [str(MONITORING / "alerts.yaml")]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [program("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, "--log.level=error"], cwd=folder) as process:
        try:
            prometheus = Prometheus(address)
            until(lambda: process.poll() is not None or prometheus.listening())
            assert process.poll() is None, "Prometheus has refused its configuration or the rules."
            yield prometheus
        finally:
            process.kill()
