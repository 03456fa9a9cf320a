"""`tercet head`, `router`, `gateway` and `worker`, and `serve` on another's Ray. The long runs are for `make chaos`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from tercet.cluster import Cluster
from tercet.cluster.node import ray_environment
from tercet_proto import inference_pb2 as api
from tercet_proto.inference_pb2_grpc import InferenceStub
from tercet_proto.workers_pb2_grpc import WorkerStub
from tests.support.harm import until
from tests.support.hosts import Hosts, http
from tests.support.models import model_folder
from tests.support.oracle import oracle
from tests.support.requests import request
from tests.support.served import Served, Setup

pytestmark = pytest.mark.crowd
PROMPT = list(range(10, 90))


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Hosts(stack, tmp_path, model=str(model_folder("llama")), kv_cache_tokens=4096, freeze_timeout=20)


def workers(gateway):
    status, text = http(f"http://127.0.0.1:{gateway.port}/cluster")
    return {worker["id"]: worker for worker in json.loads(text)["workers"]} if status == 200 else {}


def answer(gateway, tokens=12):
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    status, text = http(f"http://127.0.0.1:{gateway.port}/v1/completions", body | {"cache_salt": os.urandom(8).hex()})
    assert status == 200, text
    return json.loads(text)["choices"][0]["token_ids"]


@contextlib.contextmanager
def load(gateway):
    """No request may fail or change while it lasts."""

    def ask():
        while not over.wait(0.2):
            assert answer(gateway, 48) == expected

    expected, over = answer(gateway, 48), threading.Event()
    with ThreadPoolExecutor() as clients:
        asking = [clients.submit(ask) for _ in range(2)]
        try:
            yield
        finally:
            over.set()
        for client in asking:
            client.result()


def listening(part):
    sockets = [each for process in part.processes() for each in process.net_connections()]
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


def served_by(router):
    return re.search(r'tercet_requests_total{status="OK"} [1-9]', router.probe("/metrics")[1])


def refusal(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code()


@pytest.mark.timeout(600)
def test_hosts_join_in_any_order_keep_strangers_out_and_serve_on_through_a_new_head(hosts):
    worker, router, gateway = hosts.start("worker", "--roles", "p,d"), hosts.start("router"), hosts.start("gateway")
    for part in hosts.parts:
        part.wait_for("/live")
        assert part.probe("/started")[0] == part.probe("/ready")[0] == 503
    head = hosts.start("head")
    stranger = hosts.start("gateway", TERCET_SECRET="the secret of another cluster")
    for part in (head, worker, router, gateway):
        part.wait_for("/started").wait_for("/ready")
    tokens, before = answer(gateway), workers(gateway)
    oracle("llama").check(request(PROMPT), [api.Choice(tokens=tokens, finish_reason=api.LENGTH)])
    assert {each["host"] for each in before.values()} == {worker.address}
    assert until(lambda: any(each["transport"] and each["bandwidth"] for each in workers(gateway).values()))

    assert stranger.process.wait(120) == 1 and "Set TERCET_SECRET to the head's" in stranger.log.read_text()
    relay = min(port for port in listening(worker) if port in worker.ports[70:100])
    with grpc.insecure_channel(f"{worker.address}:{relay}") as channel:
        assert refusal(lambda: next(WorkerStub(channel).Attach(iter([])))) == grpc.StatusCode.UNAUTHENTICATED
    with grpc.insecure_channel(f"{router.address}:{router.port}") as channel:
        assert refusal(lambda: InferenceStub(channel).Generate(request(PROMPT))) == grpc.StatusCode.UNAUTHENTICATED
    for part in (head, worker, router, gateway):
        assert listening(part) <= {*part.ports, part.port, part.probe_port, hosts.ray_port}
        assert hosts.secret not in part.log.read_text() + str([each.cmdline() for each in part.processes()])

    with load(gateway):
        head.kill()
        until(lambda: all("without the head" in part.log.read_text() for part in (worker, router, gateway)))
        assert answer(gateway) == tokens and gateway.probe("/ready")[0] == 200
        head, second = hosts.start("head"), hosts.start("router")
        second.wait_for("/ready")
        until(lambda: served_by(second))
        router.process.terminate()
        assert router.process.wait(60) == 0
    assert workers(gateway).keys() == before.keys(), "No worker was started again."
    [keeper] = head.process.children()
    refused = Path(keeper.cmdline()[-1], "session_latest/logs/gcs_server.out").read_text().count("Wrong cluster ID")
    assert 0 < refused < 40 * (time.time() - keeper.create_time()), "The three older hosts poll the new head in a spin."


@pytest.mark.parametrize(
    ("arguments", "secret", "message"),
    [
        (["head", "--node-address", "127.0.0.2"], "", "needs a shared secret"),
        (["worker", "m", "--roles", "d", "--ray-address", "127.0.0.2:1"], "", "needs a shared secret"),
        (["head"], "short", "at least 16"),
        (["head", "--node-address", "0.0.0.0"], "", "other hosts cannot reach"),
        (["router", "m", "--ray-address", "ray://127.0.0.1:1"], "", "no ray://"),
        (["router", "m"], "", "--ray-address HOST:PORT"),
        (["worker", "m", "--roles", "e:2"], "", "--roles 'e:2'"),
    ],
)
def test_a_bad_start_is_refused_by_name(arguments, secret, message):
    command, environment = [sys.executable, "-m", "tercet", *arguments], os.environ | {"TERCET_SECRET": secret}
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_workers_join_freeze_and_leave_under_load_and_one_that_a_new_head_never_knew_comes_back(hosts):
    head, _, gateway = map(hosts.start, ("head", "router", "gateway"))
    first, encoder = hosts.start("worker", "--roles", "pd"), hosts.start("worker", "--roles", "e")
    gateway.wait_for(), encoder.wait_for()
    encoder.kill()
    (old,) = workers(gateway).values()
    with load(gateway):
        head.kill()
        hosts.start("head")
        second = hosts.start("worker", "--roles", "pd").wait_for()
        (new,) = until(lambda: [each for each in workers(gateway).values() if each["id"] != old["id"]])

        psutil.Process(new["pid"]).suspend()
        second.wait_for("/live", 503)
        until(lambda: second.probe("/ready")[1].startswith("waiting"))
        second.wait_for("/live").wait_for("/ready")

        psutil.Process(old["pid"]).kill()
        first.wait_for("/ready", 503).wait_for("/ready")
        until(lambda: len(now := workers(gateway)) == 2 and not now.keys() & {old["id"], new["id"]})
        processes = second.processes()
        second.process.terminate()
        assert second.process.wait(60) == 0 and not any(process.is_running() for process in processes)
    assert [each["host"] for each in workers(gateway).values()] == [first.address]


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_serve_starts_again_when_rays_own_processes_or_their_keeper_die():
    with Cluster(Setup("llama").settings()) as cluster:
        for name in ("gcs_server", None):
            keeper = psutil.Process(cluster.pid)
            processes = keeper.children(recursive=True)
            next((process for process in processes if process.name() == name), keeper).kill()
            until(lambda keeper=keeper: cluster.pid != keeper.pid and http(f"{cluster.http_url}/health")[0] == 200, 240)
            assert http(f"{cluster.http_url}/v1/completions", {"prompt": "Hi"})[0] == 200
            assert not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


_ANOTHERS_RAY = """
import sys, ray
ray.init("local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=80 << 20,
         _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], _plasma_directory=sys.argv[1], log_to_driver=False)
print(ray.get_runtime_context().gcs_address, flush=True)
for _ in sys.stdin:
    names = [actor["name"].partition("@")[0] for actor in ray.util.list_named_actors(all_namespaces=True)]
    print(round(ray.available_resources()["CPU"], 2), *sorted(name for name in names if "worker" in name), flush=True)
"""


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_serve_places_its_ranks_on_an_existing_ray_cluster_and_gives_the_room_back(monkeypatch):
    monkeypatch.setenv("TERCET_SECRET", token := os.urandom(16).hex())
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        command, environment = (
            [sys.executable, "-c", _ANOTHERS_RAY, home],
            os.environ | ray_environment(Path(home), token),
        )
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as ray:

            def held():
                print(file=ray.stdin, flush=True)
                return ray.stdout.readline().strip()

            setup = Setup("llama", workers="p:2,d", ray_address=ray.stdout.readline().strip())
            with Cluster(setup.settings()) as cluster:
                served = Served(setup, cluster.grpc_address)
                served.assert_equals_transformers([request(PROMPT), request(PROMPT, width=3)])
                assert held() == "1.7 worker:d0 worker:p0 worker:p0.1"
                os.kill(served.workers()[0]["pid"], signal.SIGKILL)
                served.assert_equals_transformers([request(PROMPT)])
            until(lambda: held() == "2.0")


@pytest.mark.chaos
def test_a_host_with_a_secret_does_not_join_a_head_that_asks_for_none(hosts):
    head, gateway = hosts.start("head", TERCET_SECRET=""), hosts.start("gateway")
    assert gateway.process.wait(240) == 1 and "lets in anyone" in gateway.log.read_text()
    assert "any user of this machine" in head.wait_for().log.read_text()
