"""The chart's own commands, each in a pod's namespaces, serve transformers' answer. The tests share one cluster."""

import base64
import contextlib
import copy
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chart import render
from tests.support.models import model_folder
from tests.support.oracle import oracle
from tests.support.pictures import data_url, picture
from tests.support.pods import Network
from tests.support.requests import request

pytestmark = pytest.mark.crowd
MODEL = "qwen3_vl"
KEY = secrets.token_hex()
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
QUESTIONS = [
    {"content": [picture(1), "What is this?"], "width": 4},
    {"content": ["Compare", picture(2, 96, 64), "with", picture(3)]},
    {"content": ["the cat and the name " * 20], "width": 2},
]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    manifests = render(
        "--namespace=serving",
        model="/model",
        settings={
            "dtype": "float32",
            "kv_cache_tokens": 8192,
            "prefill_chunk": 64,
            "freeze_timeout": 20,
            "lease_timeout": 6,
        },
        secrets={"apiKey": {"name": "keys"}},
        pods={
            "volumes": [{"name": "model", "hostPath": {"path": str(model_folder(MODEL))}}],
            "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
        },
        workers={"gpuResource": "", "env": {"UCX_TLS": "tcp", "OMP_NUM_THREADS": "1"}},
    )
    data = {"api-key": base64.b64encode(f"{KEY}\n".encode()).decode()}
    manifests.objects.append({"kind": "Secret", "metadata": {"name": "keys"}, "data": data})
    with contextlib.ExitStack() as stack:
        network = Network(stack, tmp_path_factory.mktemp("pods"), manifests)
        for component in ("decode", "prefill", "encode", "router", "router", "gateway", "head"):
            network.start(component)
        network.wait_until_ready()
        yield network


@pytest.fixture(autouse=True)
def _stays_clean(network):
    yield
    for pod in network.pods:
        print(f"--- {pod.name}\n{pod.logs()[-3000:]}")
    network.wait(lambda: not any(w["requests"] or w["pages_held"] or w["leases"] for w in workers(network)), 60)


def workers(network, roles=None):
    status, text = network.of("gateway")[0].call("http", "/cluster", headers=HEADERS)
    assert status == 200, text
    return [worker for worker in json.loads(text)["workers"] if roles in (None, worker["roles"])]


def ready(network, roles):
    """It asks once for each router, and the fewest that one of them knows counts."""
    return min(sum(worker["state"] == "ready" for worker in workers(network, roles)) for _ in network.of("router"))


def metric(router, name, **labels):
    status, text = router.call("probes", "/metrics")
    assert status == 200, text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def ask(network, content, width=None, max_tokens=24):
    """Returns a function that asserts that the answer is transformers'."""
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in content
    ]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"model": "/model", "ignore_eos": True, "return_token_ids": True, "cache_salt": secrets.token_hex()}
    body |= {"use_beam_search": True, "n": width} if width else {}
    status, text = network.of("gateway")[0].call("http", "/v1/chat/completions", body, HEADERS)
    assert status == 200, text
    choices = [SimpleNamespace(tokens=c["token_ids"], score=c.get("score")) for c in json.loads(text)["choices"]]
    asked = request(*content, max_tokens=max_tokens, width=width, stops={"ignore_eos": True})
    return lambda: oracle(MODEL).check(asked, choices)


@contextlib.contextmanager
def load(network):
    """Asks each of the questions over and over. None may fail, and every answer must be transformers'."""
    checks, stop = [], threading.Event()

    def repeat(question):
        while not stop.is_set():
            checks.append(ask(network, **question))
            stop.wait(0.2)  # leaves a small machine room to start pods

    def wait(condition):
        network.wait(lambda: any(client.done() for client in clients) or condition())
        [client.result() for client in clients if client.done()]

    def flows():
        enough = len(checks) + 2 * len(QUESTIONS)
        wait(lambda: len(checks) >= enough)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(repeat, question) for question in QUESTIONS]
        try:
            flows()
            yield SimpleNamespace(wait=wait, flows=flows)
        finally:
            stop.set()
    for client in clients:
        client.result()
    for check in checks:
        check()


def test_answers_equal_transformers_and_their_pages_cross_the_network(network):
    [decode] = network.of("decode")
    before = decode.bytes_received()
    for question in QUESTIONS:
        ask(network, **question)()
    [reader] = network.wait(lambda: [worker for worker in workers(network, "d") if worker["bytes_received"]])
    assert decode.bytes_received() - before > reader["bytes_received"]
    assert workers(network, "p")[0]["bytes_received"]
    assert network.of("gateway")[0].call("http", "/v1/models")[0] == 401


def test_workers_that_have_read_report_tcp_and_its_speed(network):
    ask(network, **QUESTIONS[0])()
    network.wait(lambda: all(w["bandwidth"] for w in workers(network) if w["roles"] != "e"), 10)
    assert all("tcp" in worker["transport"] for worker in workers(network) if worker["roles"] != "e")


def test_the_helm_test_passes(network):
    [pod] = network.manifests.all("Pod").values()
    assert '"choices"' in network.add(pod).run()


def test_the_gateway_and_a_grpc_client_each_spread_their_calls_over_the_routers(network):
    def shares(send):
        before = [metric(router, "tercet_requests_total") for router in network.of("router")]
        send()
        after = [metric(router, "tercet_requests_total") for router in network.of("router")]
        return [new - old for old, new in zip(before, after, strict=True)]

    assert min(shares(lambda: [ask(network, ["Hello"], max_tokens=1) for _ in range(20)])) >= 7

    [client] = copy.deepcopy(list(network.manifests.all("Pod").values()))
    del client["spec"]["initContainers"]
    client["spec"]["containers"][0]["command"][-1] = (
        "import os, tercet\n"
        "with tercet.Client(os.environ['TERCET_ADDRESS'], api_key=os.environ['TERCET_API_KEY']) as client:\n"
        "    for _ in range(20): client.chat('Hello', max_tokens=1)"
    )
    assert min(shares(network.add(client).run)) >= 7


def test_requests_wait_while_the_only_prefill_worker_is_cut_off_and_finish_when_it_is_back(network):
    [prefill] = network.of("prefill")
    with load(network) as traffic:
        with prefill.cut_off():
            traffic.wait(lambda: not any(router.probe("readinessProbe") for router in network.of("router")))
            assert all(pod.probe("livenessProbe") for pod in network.pods if pod is not prefill)
        traffic.flows()
    network.wait_until_ready()


def test_reads_that_a_cut_between_two_workers_breaks_are_made_again(network):
    def retries():
        return sum(metric(router, "tercet_retries_total") for router in network.of("router"))

    [prefill], [decode] = network.of("prefill"), network.of("decode")
    with load(network) as traffic:
        with decode.cut_off_from(prefill):
            before = retries()
            traffic.wait(lambda: retries() > before + len(QUESTIONS))
        traffic.flows()


def test_under_load_a_new_head_takes_in_a_new_worker_and_the_old_worker_drains(network):
    [old] = network.of("decode")
    with load(network) as traffic:
        network.of("head")[0].kill()
        network.start("head")
        network.start("decode")
        traffic.wait(lambda: ready(network, "d") == 2)
        traffic.wait(lambda: all(worker["bytes_received"] for worker in workers(network, "d")))
        assert old.delete() == 0
        traffic.flows()
    network.wait(lambda: len(workers(network, "d")) == 1)
    network.wait_until_ready()
