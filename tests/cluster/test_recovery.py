"""Kills, freezes and SIGTERM, on real processes. The long runs are for `make chaos`."""

import contextlib
import json
import random
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tercet_proto import inference_pb2 as api
from tests.support.harm import mixed_request, outcome, retries, until
from tests.support.models import SMOLVLM
from tests.support.pictures import PHOTO, data_url, picture
from tests.support.requests import request
from tests.support.served import SPARES, Setup, on_cluster, start_cluster

LONG = {"max_tokens": 1200, "stops": {"ignore_eos": True}}


def status(cluster, path, body=None, seconds=60):
    """0 if nobody answers."""
    call = urllib.request.Request(cluster.http_url + path, body and json.dumps(body).encode())
    call.add_header("Content-Type", "application/json")
    try:
        with urllib.request.urlopen(call, timeout=seconds) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return 0


def workers(cluster):
    with contextlib.suppress(grpc.RpcError):
        return cluster.stub.GetCluster(api.GetClusterRequest(), timeout=5).workers
    return []


def whole(cluster, count=6):
    until(lambda: [w.state for w in workers(cluster)] == ["ready"] * count and status(cluster, "/health") == 200)


def listener(address):
    """The process of this test's cluster that listens there."""
    port = int(address.rpartition(":")[2])
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(s.laddr.port == port and s.status == psutil.CONN_LISTEN for s in process.net_connections()):
                return process
    raise AssertionError(f"Nothing listens on {address}.")


def harm_a_busy_worker(cluster, role, harm, harmed, calls):
    """Or an idle one, should the calls be over before one is caught at work."""

    def busy():
        over = all(call.done() for call in calls)
        return [w for w in workers(cluster) if w.roles == role and (w.requests or over) and w.id not in harmed]

    victim = until(busy)[0]
    psutil.Process(victim.pid).send_signal(harm)
    harmed.add(victim.id)


def run_chaos(cluster, faults, wave, seed=0):
    """Each fault strikes a worker that holds some of a wave of requests. Returns the front's memory after each."""
    chance, harmed, memory = random.Random(seed), set(), []
    front = [listener(cluster.grpc_address), listener(cluster.http_url)]

    def read(call, hang_up_after):
        pieces = []
        for piece in call:
            pieces.append(piece)
            if len(pieces) == hang_up_after:
                call.cancel()
                return None
        return outcome(pieces)

    with ThreadPoolExecutor(wave) as readers:
        for number, (role, harm) in enumerate(faults):
            seeds = range((seed + number) * wave, (seed + number + 1) * wave)
            calm = [mixed_request(one, cache_salt="calm") for one in seeds]
            expected = [outcome([response]) for response in cluster.generate_together(calm)]
            calls = [cluster.stub.GenerateStream(mixed_request(one), timeout=240) for one in seeds]
            hang_ups = [chance.randint(1, 8) if chance.random() < 0.1 else None for _ in calls]
            answers = readers.map(read, calls, hang_ups)
            if role == "d":  # in mid-answer, so that there is delivered text to go on from
                cluster.generate(request("Hi", max_tokens=chance.randint(2, 12), stops={"ignore_eos": True}))
            harm_a_busy_worker(cluster, role, harm, harmed, calls)
            for one, answer, undisturbed in zip(seeds, answers, expected, strict=True):
                assert answer in (None, undisturbed), f"request {one}, after {harm.name} to {role}"
            memory.append(sum(process.memory_info().rss for process in front))
    until(lambda: not harmed & {worker.id for worker in workers(cluster)})
    whole(cluster)
    return memory


@on_cluster(SPARES)
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_answers_do_not_change_when_a_worker_of_each_role_is(cluster, harm):
    before = retries(cluster, "worker_lost")
    run_chaos(cluster, [(role, harm) for role in "epd"], wave=32, seed=harm)
    assert retries(cluster, "worker_lost") > before


@on_cluster(SPARES)
def test_sigterm_to_each_role_cuts_nothing_off(cluster):
    run_chaos(cluster, [(role, signal.SIGTERM) for role in "epd"], wave=32, seed=30)


@on_cluster(SPARES)
def test_a_draining_router_or_gateway_finishes_its_streams_and_comes_back(cluster):
    body = json.dumps({"prompt": "Hi", "max_tokens": 1200, "ignore_eos": True, "stream": True}).encode()
    call = urllib.request.Request(f"{cluster.http_url}/v1/completions", body, {"Content-Type": "application/json"})
    front = [listener(cluster.grpc_address), listener(cluster.http_url)]
    with urllib.request.urlopen(call, timeout=120) as response:
        for process in front:
            process.terminate()
        text = response.read().decode()
    assert '"finish_reason":"length"' in text and text.strip().endswith("[DONE]")
    until(lambda: not any(process.is_running() for process in front))
    whole(cluster)


@on_cluster(SPARES)
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_clients_hear_unavailable_and_workers_go_on_when_the_router_is(cluster, harm):
    ids, router = {worker.id for worker in workers(cluster)}, listener(cluster.grpc_address)
    with ThreadPoolExecutor(1) as client:
        body = {"prompt": "Hi", "n": 8, "max_tokens": 1200, "ignore_eos": True}
        over_http = client.submit(status, cluster, "/v1/completions", body)
        until(lambda: any(worker.requests for worker in workers(cluster)))
        call = cluster.stub.GenerateStream(request("Hi", picture(0), n=8, **LONG))
        next(call)
        router.send_signal(harm)
        assert (status(cluster, "/health"), status(cluster, "/live")) == (503, 200)
        with pytest.raises(grpc.RpcError) as error:
            list(call)
        assert (error.value.code(), over_http.result()) == (grpc.StatusCode.UNAVAILABLE, 503)
    whole(cluster)
    assert {worker.id for worker in workers(cluster)} == ids
    assert status(cluster, "/v1/completions", {"prompt": "Hi"}) == 200


@on_cluster(SPARES)
def test_two_hundred_large_images_are_answered_or_refused_and_health_still_answers(cluster):
    def ask(seed):
        part = {"type": "image_url", "image_url": {"url": images[seed % 4]}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 2, "cache_salt": str(seed)}
        return status(cluster, "/v1/chat/completions", body, 240)

    images = [data_url(picture(seed, 1000, 750)) for seed in range(4)]
    with ThreadPoolExecutor(200) as clients:
        asked = [clients.submit(ask, seed) for seed in range(200)]
        while not all(one.done() for one in asked):
            assert status(cluster, "/health") == 200
            time.sleep(0.2)
    assert {200} <= {one.result() for one in asked} <= {200, 429}


@pytest.mark.chaos
@pytest.mark.timeout(1200)
@on_cluster(SPARES)
def test_a_thousand_requests_survive_twenty_kills_and_freezes(cluster):
    chance = random.Random(1)
    faults = [("dped"[number % 4], chance.choice([signal.SIGKILL, signal.SIGSTOP])) for number in range(20)]
    memory = run_chaos(cluster, faults, wave=50, seed=100)
    print({cause: retries(cluster, cause) for cause in ("worker_lost", "transfer_failed")}, [m >> 20 for m in memory])
    assert retries(cluster, "worker_lost") >= 20
    assert memory[-1] - memory[4] < 32 << 20


@pytest.mark.chaos
def test_the_only_prefill_worker_can_restart_five_times_under_load():
    with start_cluster(Setup("qwen3_vl", workers="e,p,d")) as cluster:
        others, harmed = {worker.id for worker in workers(cluster) if worker.roles != "p"}, set()
        for wave in range(5):
            seeds = range(20 * wave, 20 * wave + 20)
            calls = [cluster.stub.Generate.future(mixed_request(seed)) for seed in seeds]
            harm_a_busy_worker(cluster, "p", signal.SIGKILL, harmed, calls)
            until(lambda: status(cluster, "/health") == 503)
            assert status(cluster, "/live") == 200
            answers = [outcome([call.result(120)]) for call in calls]
            assert answers == [outcome([cluster.generate(mixed_request(seed))]) for seed in seeds]
        assert others < {worker.id for worker in workers(cluster)}
        cluster.assert_clean()


@pytest.mark.chaos
def test_a_slow_image_is_not_taken_for_a_freeze():
    with start_cluster(Setup(SMOLVLM, freeze_timeout=4)) as cluster, ThreadPoolExecutor(1) as client:
        ids = [worker.id for worker in workers(cluster)]
        answer = client.submit(cluster.generate, request(PHOTO, "What is this?", max_tokens=4))
        until(lambda: answer.done() or status(cluster, "/health") != 200, 240)
        assert answer.result(0).usage.prompt_tokens > 800
        assert [worker.id for worker in workers(cluster)] == ids
