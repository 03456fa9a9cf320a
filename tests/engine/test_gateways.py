"""Real gateways before real routers and workers: replicas, and the fields that cross all three."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tercet_proto import inference_pb2 as api
from tests.gateway.mock import start_gateway
from tests.support.engine import start_router
from tests.support.oracle import oracle
from tests.support.served import Setup, on_engine

SPLIT = Setup("llama", workers="p,d")


@contextlib.contextmanager
def another_router(engine):
    with start_router(SPLIT.settings(), engine.worker_addresses) as address:
        yield SimpleNamespace(address=address)


@pytest.fixture
def gateway(engine):
    with start_gateway(SimpleNamespace(address=engine.grpc_address)) as gateway:
        yield gateway


@on_engine(SPLIT)
def test_two_gateways_and_two_routers_share_workers_and_outlast_one_router(engine):
    def check(gateway, number):
        prompt, width = f"Story number {number} begins with", number // 2 % 3 + 1
        beams = {"use_beam_search": True, "best_of": width} if width > 1 else {}
        reply = gateway.complete(prompt=prompt, max_tokens=12, temperature=0, return_token_ids=True, **beams)
        assert reply.status == 200, reply.data
        (choice,) = reply.json["choices"]
        finish = choice["finish_reason"].upper()
        given = api.Choice(
            text=choice["text"], tokens=choice["token_ids"], score=choice.get("score"), finish_reason=finish
        )
        return api.GenerateRequest(prompt=prompt, max_tokens=12, beams={"width": width} if beams else None), [given]

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as spare, ThreadPoolExecutor(12) as threads:
        routers = [SimpleNamespace(address=engine.grpc_address), spare.enter_context(another_router(engine))]
        gateways = [stack.enter_context(start_gateway(*routers)) for _ in range(2)]
        answers = list(threads.map(check, itertools.cycle(gateways), range(12)))
        with start_gateway(routers[1]) as direct:
            assert re.search(rb'tercet_requests_total{status="OK"} [1-9]', direct.send("/metrics").data)
        in_flight = threads.map(check, itertools.cycle(gateways), range(12, 36))
        spare.close()
        answers += [*in_flight, *threads.map(check, gateways * 2, range(4))]
    for asked, choices in answers:
        oracle("llama").check(asked, choices)


@on_engine(SPLIT)
@pytest.mark.parametrize("method", ["chat", "complete"])
def test_every_chunk_can_have_the_usage_so_far(engine, gateway, method):
    fields = {"max_tokens": 20, "ignore_eos": True, "return_token_ids": True, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = getattr(gateway, method)(**fields, stream_options=options).events
    prompt = (events[0] if method == "chat" else events[0]["choices"][0])["prompt_token_ids"]
    chunks = [event for event in events if "token_ids" in event["choices"][0]]
    counts = itertools.accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["total_tokens"] - len(prompt) for chunk in chunks] == list(counts)
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (len(prompt), 20)


@on_engine(SPLIT)
def test_a_choice_names_what_stopped_it(engine, gateway):
    def ask(**fields):
        fields = {"guided_regex": "abcdé", "temperature": 0, "return_token_ids": True, "max_tokens": 30} | fields
        return gateway.chat(**fields).json["choices"][0]

    assert ask()["stop_reason"] is None and ask(stop=["x", "dé"])["stop_reason"] == "dé"
    first = ask(guided_regex=None, max_tokens=1)["token_ids"][0]
    assert ask(guided_regex=None, stop_token_ids=[first])["stop_reason"] == first


@on_engine(SPLIT)
def test_a_chat_can_show_its_prompt(engine, gateway):
    reply = gateway.chat(max_tokens=1, return_prompt_text=True, return_token_ids=True).json
    assert "Hello" in reply["prompt_text"]
    assert reply["prompt_text"] == gateway.send("/detokenize", {"tokens": reply["prompt_token_ids"]}).json["prompt"]


@on_engine(Setup("idefics3", workers="epd"))
def test_a_file_that_is_no_image_is_a_fault_of_the_field_that_holds_it(engine, gateway):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]}]
    assert gateway.chat(messages=messages).error["param"] == "messages"
    assert gateway.respond(input=messages).error["param"] == "input"
