"""Two gateways, two routers and two workers as real processes, watched by a real Prometheus and a collector.

The tests that add requests or do harm come last.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml
from playwright.sync_api import expect

from tests.gateway.mock import HELLO, Http
from tests.support.browser import start_browser, visit
from tests.support.harm import until
from tests.support.hosts import Hosts
from tests.support.models import model_folder
from tests.support.monitoring import MONITORING, Collector, samples, start_prometheus
from tests.support.pictures import data_url, picture
from tests.support.programs import program
from tests.support.served import SMALL_SPLIT, on_cluster

pytestmark = pytest.mark.crowd
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
KEY = {"Authorization": "Bearer sesame"}
SECRET = "my private words"
REQUESTS = 8


def chat(gateway, number=0, **fields):
    content = [{"type": "image_url", "image_url": data_url(picture(number % 2))}, {"type": "text", "text": SECRET}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6, "min_tokens": 6} | fields
    trace = secrets.token_hex(16)
    reply = gateway.send("/v1/chat/completions", body, KEY | {"traceparent": f"00-{trace}-{'1' * 16}-01"})
    return SimpleNamespace(status=reply.status, json=reply.json, id=reply.headers["x-request-id"], trace=trace)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """After some requests, which Prometheus has seen from before the first."""
    program("prometheus")
    folder = tmp_path_factory.mktemp("watched")
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(Collector())
        settings = {"model": str(model_folder("idefics3")), "kv_cache_tokens": 4096, "api_key": "sesame"}
        hosts = Hosts(stack, folder, **settings, otlp_endpoint=collector.url, log_format="json", log_level="debug")
        hosts.environment["OTEL_BSP_SCHEDULE_DELAY"] = "100"
        hosts.start("head")
        hosts.start("worker", "--roles", "ep,d")
        routers, fronts = ([hosts.start(command) for _ in range(2)] for command in ("router", "gateway"))
        gateways = [Http(f"http://127.0.0.1:{front.port}") for front in fronts]
        for part in hosts.parts:
            part.wait_for()
        urls = [gateway.url for gateway in gateways] + [f"http://{each.address}:{each.probe_port}" for each in routers]
        prometheus = stack.enter_context(start_prometheus(folder, urls, "sesame"))
        until(lambda: prometheus.values("up") == [1] * 4)
        replies = []
        while len(replies) < REQUESTS or not all(prometheus.values('tercet_requests_total{status="OK"}')):
            replies.append(chat(gateways[len(replies) // 2 % 2], len(replies)))
            assert replies[-1].status == 200 and len(replies) < 200
            time.sleep(0.1 * (len(replies) >= REQUESTS))
        twice = time.time() + 2  # a rate needs two scrapes
        until(lambda: sum(scraped > twice for scraped in prometheus.values("timestamp(up) and up == 1")) == 4)
        yield SimpleNamespace(
            prometheus=prometheus, collector=collector, gateways=gateways, replies=replies, parts=hosts.parts
        )


def filled(query):
    """As Grafana does."""
    return query.replace("$__rate_interval", "5m").replace("$namespace", "test").replace("$job", "tercet")


def test_sums_over_all_replicas_count_everything_once(watched):
    values, usages = watched.prometheus.values, [reply.json["usage"] for reply in watched.replies]
    workers = watched.gateways[0].send("/cluster", None, KEY).json["workers"]
    totals = {
        "tercet_requests_total": len(usages),
        "tercet_http_requests_total": len(usages),
        "tercet_images_total": len(usages),
        "tercet_cached_images_total": len(usages) - 2,
        "tercet_token_gap_seconds_count": len(usages),
        "tercet_prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "tercet_cached_tokens_total": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
        "tercet_completion_tokens_total": 6 * len(usages),
        "tercet_transfer_bytes_total": sum(worker["bytes_received"] for worker in workers),
        "tercet_worker_info": 2,
        "tercet_worker_pages": sum(worker["pages_total"] for worker in workers),
    }
    assert {name: sum(values(name)) for name in totals} == totals
    assert not any(sum(values(f"resets({name}[1h])")) for name in totals if name.endswith("_total"))


def test_every_query_parses_and_selects_series_that_exist_and_every_panel_has_data(watched):
    prometheus = watched.prometheus
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    for target in targets:
        found = prometheus.get("query", query=filled(target["expr"]))["result"]
        assert found and set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys(), target

    (group,) = prometheus.get("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == list(ALERTS)
    queries = [*ALERTS.values(), *(target["expr"] for target in targets), *map(str, DASHBOARD["templating"]["list"])]
    for selector in set(re.findall(r"tercet_\w+(?:{[^}]*})?", filled(" ".join(queries)))):
        assert prometheus.values(selector.replace("mismatched", "ready")), selector
    for name, query in ALERTS.items():
        assert not prometheus.values(query) or name.startswith("TercetSlow"), name  # a busy CPU is slow
        if (lowered := re.sub(r"> [\d.]+", ">= 0", query)) != query:
            assert prometheus.values(lowered), name


def test_the_manual_lists_every_metric_and_alert(watched):
    manual = (MONITORING.parents[3] / "docs" / "monitoring.md").read_text()
    served = {name.removesuffix("_total") for name in watched.prometheus.get("metadata")}
    assert {name.removesuffix("_total") for name in re.findall(r"(?m)^\| `(tercet_\w+)", manual)} == served
    assert set(re.findall(r"`(Tercet[A-Z]\w+)`", manual)) == set(ALERTS)


def test_a_request_has_one_trace_and_json_log_lines_and_its_text_is_in_neither(watched):
    reply = watched.replies[0]
    services = {f"tercet-{name}" for name in ("gateway", "router", "encoder", "prefill", "decode")}
    until(lambda: {span.service for span in watched.collector.trace(reply.trace)} == services)

    def records():
        return [json.loads(line) for part in watched.parts for line in part.log.read_text().split("\n")[:-1]]

    def about_it():
        return {(each["service"], each["trace_id"]) for each in records() if each.get("request_id") == reply.id}

    until(lambda: len(about_it()) == 2)
    assert {(service[:6], trace) for service, trace in about_it()} == {("gatewa", reply.trace), ("router", reply.trace)}
    assert SECRET not in str(records()) and SECRET.encode() not in watched.collector.received


def test_the_playground_shows_the_apis_beams_and_every_stage(watched):
    schema, gateway = {"enum": ["cat", "dog", "<b>bird"]}, watched.gateways[0]
    with start_browser() as browser, visit(browser, gateway.url) as page:
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": picture(0)})
        page.get_by_label("Low detail").uncheck()
        page.get_by_label("Prompt").fill(SECRET)
        page.get_by_label("JSON schema").fill(json.dumps(schema))
        page.get_by_label("Beam width").fill("3")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".stage.decode")).to_be_visible()
        expect(page.locator(".worker").last).to_contain_text(re.compile(r"[A-Z]+ at [\d.]+ .?B/s"))
        shown, stages = (page.locator(kind).all_text_contents() for kind in ("#answers .text", ".stage .name"))
    reply = chat(gateway, guided_json=schema, use_beam_search=True, n=3, max_tokens=128, min_tokens=None)
    assert shown == [choice["message"]["content"] for choice in reply.json["choices"]] and len(shown) > 1
    assert {name.split()[0] for name in stages} >= {"Prepare", "Read", "Queue", "Prefill", "Transfer", "Decode"}


def test_alerts_fire_when_the_only_decode_worker_is_lost_under_a_request(watched):
    prometheus, gateway = watched.prometheus, watched.gateways[0]
    (decode,) = [each for each in gateway.send("/cluster", None, KEY).json["workers"] if each["roles"] == "d"]
    until(lambda: not any(prometheus.values("tercet_requests_open")))
    os.kill(decode["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(chat, gateway, messages=HELLO)
        until(lambda: sum(prometheus.values("tercet_requests_open")))
        os.kill(decode["pid"], signal.SIGKILL)
        for name in "TercetCannotServe", "TercetRequestsHeld", "TercetRecoveringOften":
            until(lambda name=name: prometheus.values(f"last_over_time(({ALERTS[name]})[5m:250ms])"))
        for router in watched.parts[2:4]:
            router.kill()
        reply.result()
    for name in "TercetCannotServe", "TercetTargetDown":
        until(lambda name=name: prometheus.values(ALERTS[name]))


@on_cluster(SMALL_SPLIT)
def test_tercet_serve_has_all_its_metrics_at_one_address(cluster):
    found = samples(Http(cluster.http_url).send("/metrics").data.decode())
    assert {"tercet_http_requests_total", "tercet_requests_total"} <= {name for name, *_ in found}
    assert [value for (name, *_), value in found.items() if name == "tercet_worker_info"] == [1, 1, 1]
