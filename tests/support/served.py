"""A running Tercet, seen through its public gRPC API, and the set-ups that tests share.

    @on_cluster(Setup("qwen3_vl", workers="e,p,d"))      # Ray, processes, HTTP: about 20 s to start
    def test_something(cluster): ...

    @on_engine(Setup("llama", workers="p,d"), ...)       # the same workers and router, on threads of this process
    def test_something_else(engine): ...

Tests with equal set-ups run in a row on one server, and each must leave it clean.
"""

import contextlib
import copy
import json
import secrets
import time
import urllib.request

import grpc
import pytest

from tercet_common.settings import Settings
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub

_PATIENCE = 240


class Setup:
    """A model, named as for `model_folder`, and fields of Settings."""

    def __init__(self, model, **fields):
        self.model, self.fields = model, fields

    def __repr__(self):
        """Of characters that `pytest -k` takes."""
        fields = (f"{name}:{value}".replace(",", "+") for name, value in sorted(self.fields.items()))
        return "-".join([self.model.rpartition("/")[2], *fields])

    def settings(self):
        from tests.support.models import model_folder  # slow to import, and most test files never need it

        usual = {"served_model_name": self.model, "port": 0, "grpc_port": 0, "dtype": "float32"}
        return Settings(model=str(model_folder(self.model)), **usual | {"kv_cache_tokens": 16384} | self.fields)


# Clusters that several files share.
DEFAULT_SPLIT = Setup("HuggingFaceTB/SmolVLM-256M-Instruct", workers="e,p,d")  # as `make run` starts it
SMALL_SPLIT = Setup("qwen3_vl", workers="e,p,d", prefill_chunk=37)
SPARES = Setup("qwen3_vl", workers="2e,2p,2d", prefill_chunk=48, freeze_timeout=4)


def on_cluster(*setups):
    return pytest.mark.parametrize("cluster", setups, indirect=True, ids=repr)


def on_engine(*setups):
    return pytest.mark.parametrize("engine", setups, indirect=True, ids=repr)


class Served:
    def __init__(self, setup, grpc_address, http_url=None):
        self.model, self.grpc_address, self.http_url = setup.model, grpc_address, http_url
        self.channel = grpc.insecure_channel(grpc_address, [("grpc.max_receive_message_length", -1)])
        self.stub = InferenceStub(self.channel)

    def generate(self, request):
        return self.stub.Generate(request, timeout=_PATIENCE)

    def generate_together(self, requests):
        calls = [self.stub.Generate.future(request, timeout=_PATIENCE) for request in requests]
        return [call.result() for call in calls]

    def assert_equals_transformers(self, requests, together=True):
        """Nothing comes from the cache of an earlier call."""
        from tests.support.oracle import oracle

        salted = [copy.deepcopy(request) for request in requests]
        for request in salted:
            request.cache_salt = secrets.token_hex()
        responses = self.generate_together(salted) if together else [self.generate(request) for request in salted]
        for request, response in zip(requests, responses, strict=True):
            oracle(self.model).check(request, response.choices)
        return responses

    def workers(self):
        """The entries of /cluster."""
        if self.http_url:
            with urllib.request.urlopen(f"{self.http_url}/cluster", timeout=_PATIENCE) as response:
                return json.load(response)["workers"]
        workers = self.stub.GetCluster(api.GetClusterRequest(), timeout=_PATIENCE).workers
        return [{name: getattr(worker, name) for name in worker.DESCRIPTOR.fields_by_name} for worker in workers]

    def assert_clean(self, seconds=10):
        """No worker holds a request, a page or a lease, long before any lease would run out."""
        deadline = time.monotonic() + seconds
        while True:
            workers = self.workers()
            if workers and not any(w["requests"] or w["pages_held"] or w["leases"] for w in workers):
                return
            assert time.monotonic() < deadline, f"Not clean: {workers}"
            time.sleep(0.02)


@contextlib.contextmanager
def start_cluster(setup):
    """A cluster of one's own, for tests that harm it."""
    from tercet.cluster import Cluster

    with Cluster(setup.settings()) as cluster:
        served = Served(setup, cluster.grpc_address, cluster.http_url)
        with served.channel:
            yield served
