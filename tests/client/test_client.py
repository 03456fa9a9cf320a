import asyncio
import base64
import dataclasses
import inspect
import io
import json
import pickle
import subprocess
import sys
import threading

import grpc
import jsonschema
import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel

import tercet
from tercet_common import errors
from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, Abort, piece


class Pet(BaseModel):
    legs: int


@dataclasses.dataclass
class Bird:
    wings: int


class Blocking:
    """An AsyncClient behind Client's interface, so that both pass the same tests."""

    def __init__(self, runner, address, **access):
        async def make():
            return tercet.AsyncClient(address, **access)

        self._run, self._client = lambda work: runner.get_loop().run_until_complete(work), runner.run(make())

    def __getattr__(self, name):
        def call(*arguments, **options):
            work = getattr(self._client, name)(*arguments, **options)
            return self._pieces(work) if inspect.isasyncgen(work) else self._run(work)

        return call

    def _pieces(self, pieces):
        try:
            while each := self._run(anext(pieces, None)):
                yield each
        finally:
            self._run(pieces.aclose())


@pytest.fixture(params=["sync", "async"])
def client(request, router):
    with asyncio.Runner() as runner:
        sync = request.param == "sync"
        client = tercet.Client(router.address, api_key="k") if sync else Blocking(runner, router.address, api_key="k")
        yield client
        client.close()


def said(request):
    return request.chat.messages[-1].content[-1].text


def test_the_client_imports_without_torch_or_ray():
    heavy = "{'torch', 'ray', 'transformers', 'aiohttp', 'uvicorn'}"
    code = f"import sys, tercet; tercet.Client, tercet.AsyncClient; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_question_is_greedy_unless_told_otherwise(client, router):
    reply = client.chat("Hello")
    assert (str(reply), reply.choices[0].tokens, reply.choices[0].finish_reason) == ("Hi there", [5, 6, 2], "stop")
    assert reply.usage.prompt_tokens == 7 and router.metadata["authorization"] == "Bearer k"
    assert said(router.request) == "Hello" and router.request.sampling == api.Sampling()
    client.complete([1, 2], beams=4, n=2, length_penalty=0, choices=["a"], logprobs=0, seed=None)
    request = router.request
    assert (request.prompt_tokens.ids, request.beams) == ([1, 2], api.Beams(width=4, length_penalty=0))
    assert request.n == 2 and request.grammar.choice.texts == ["a"] and request.HasField("logprobs")
    assert client.detokenize(client.tokenize("é")) == "é"
    assert (client.model().name, client.workers()[0].id) == ("org/model", "epd-1")


def test_a_pydantic_model_is_the_schema_and_the_result(client, router):
    router.script = [piece('{"legs": 4}', finish_reason=api.STOP)]
    assert client.chat("A cat", schema=Pet).parsed == Pet(legs=4)
    assert '"required":["legs"]' in router.request.grammar.json_schema
    assert client.chat("A cat", schema={"type": "object"}).parsed == {"legs": 4}
    router.script = [piece('{"le', finish_reason=api.LENGTH)]
    with pytest.raises(ValueError, match="max_tokens"):
        _ = client.chat("A cat", schema=Pet).parsed


def test_pictures_come_as_paths_bytes_and_data_urls_in_order(client, router, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"1")
    earlier = {
        "role": "user",
        "content": [path, "and", {"type": "image_url", "image_url": {"url": "data:;base64,Mg=="}}],
    }
    client.chat([earlier, {"role": "user", "content": "Well?"}], images=[b"3", str(path)], detail="low")
    parts = [[part.text or part.image.data for part in message.content] for message in router.request.chat.messages]
    assert parts == [[b"1", "and", b"2"], [b"3", b"1", "Well?"]]
    assert router.request.chat.messages[1].content[0].image.low_detail


def test_a_url_inside_a_message_never_reaches_the_clients_files(client, tmp_path):
    (path := tmp_path / "private").write_bytes(b"1")
    for url in str(path), path.as_uri():
        for part in {"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": url}:
            with pytest.raises(errors.InvalidRequestError):
                client.chat([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P", "CMYK", "I;16", "F"])
def test_a_pil_image_arrives_upright_and_unchanged(client, router, mode):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 5), dtype=np.uint8)).convert(mode)
    picture.getexif()[0x0112] = 6
    client.chat("Look", images=picture)
    sent = Image.open(io.BytesIO(router.request.chat.messages[0].content[0].image.data))
    assert sent.mode == mode and 0x0112 not in sent.getexif()
    assert np.array_equal(np.asarray(sent), np.rot90(np.asarray(picture), -1))


@pytest.mark.parametrize(
    ("options", "says"),
    [({"max_token": 1}, "Did you mean max_tokens"), ({"n": -1}, "n: "), ({"length_penalty": 2}, "needs beams"),
     ({"schema": Pet, "regex": "a"}, "one constraint"), ({"schema": Pet(legs=4)}, "schema: .*instance of Pet"),
     ({"schema": Blocking}, "schema: .*Blocking"), ({"images": np.zeros((4, 4, 3))}, "images: .*not ndarray"),
     ({"images": tercet.Video(b"1")}, "images: .*not Video"), ({"images": io.StringIO("a")}, 'images: .*"rb"'),
     ({"videos": [Image.new("L", (1, 1))]}, "videos: .*not Image"), ({"images": "data:;base64,?"}, "images: .*base64"),
     ({"stop": "caf\udce9"}, "UTF-8|unicode"), ({"schema": {"title": "caf\udce9"}}, "UTF-8")],
)  # fmt: skip
def test_a_bad_option_is_refused_by_name(client, options, says):
    with pytest.raises(errors.InvalidRequestError, match=says):
        client.chat("Hello", **options)


def test_the_servers_errors_become_exceptions(client, router):
    router.script = [HANG]
    with pytest.raises(errors.DeadlineError):
        client.chat("Hello", timeout=0.2)
    with pytest.raises(errors.InvalidRequestError, match="--max-request-bytes"):
        client.chat("Hello", images=bytes(1 << 24))
    router.refusal = Abort(grpc.StatusCode.INVALID_ARGUMENT, "Too long.", "max_tokens")
    with pytest.raises(errors.InvalidRequestError, match="Too long") as raised:
        list(client.complete_stream("Once"))
    assert raised.value.field == "max_tokens"


def test_a_stream_gives_pieces_and_closing_it_cancels_the_request(client, router):
    pieces = list(client.chat_stream("Hello"))
    assert [each.text for each in pieces] == ["Hi", " there", ""] and pieces[-1].usage.completion_tokens == 3
    router.script = [piece("Hi"), HANG]
    stream = client.chat_stream("Hello")
    assert next(stream).text == "Hi" and router.hanging.acquire(timeout=10)
    stream.close()
    assert router.cancelled.acquire(timeout=10)


def test_a_stream_takes_its_arguments_as_they_are_at_the_call(client, router):
    history, prompt, stop = [{"role": "user", "content": ["Hello"]}], [1, 2], ["a"]
    with io.BytesIO(b"1") as file:
        chat, completion = client.chat_stream(history, images=file), client.complete_stream(prompt, stop=stop)
    history[0]["content"].append("again")
    history.append({"role": "assistant", "content": ""})
    prompt.append(3)
    stop.clear()
    assert list(chat) and list(completion)
    (message,), second = router.requests[0].chat.messages, router.requests[1]
    assert [part.text or part.image.data for part in message.content] == [b"1", "Hello"]
    assert (second.prompt_tokens.ids, second.stops.strings) == ([1, 2], ["a"])


def test_calls_that_are_awaited_together_keep_their_own_messages(router):
    async def ask():
        async with tercet.AsyncClient(router.address) as client:
            message, calls = {"role": "user"}, []
            for message["content"] in "ab":
                calls += [client.chat([message]), client.batch([[message]], progress=False)]
            await asyncio.gather(*calls)

    asyncio.run(ask())
    assert sorted(map(said, router.requests)) == list("aabb")


def test_a_reply_with_calls_can_be_added_to_the_conversation(client, router):
    call = api.ToolCall(id="c", name="add", arguments='{"a": 1}')
    router.script = [piece(reasoning="Hm.", tool_calls=[call], finish_reason=api.TOOL_CALLS)]
    reply = client.chat("Add", tools=[{"type": "function", "function": {"name": "add"}}])
    client.chat([reply.message])
    (message,) = router.request.chat.messages
    assert (message.role, message.reasoning, list(message.tool_calls)) == ("assistant", "Hm.", [call])


def test_a_batch_keeps_its_order_though_the_first_finishes_last(client, router, capsys):
    last_came = threading.Event()

    def script(request):
        if said(request) == "9":
            last_came.set()
        if said(request) == "0":
            assert last_came.wait(10)
        return [piece(said(request) + request.chat.messages[0].content[0].image.data.decode(), finish_reason=api.STOP)]

    router.script = script
    replies = client.batch([str(n) for n in range(10)], images=[b"%d" % n for n in range(10)], concurrency=2)
    assert [reply.text for reply in replies] == [f"{n}{n}" for n in range(10)]
    assert "10/10" in capsys.readouterr().err and client.batch([], progress=False) == []


def test_a_failure_in_a_batch_names_its_item_and_cancels_the_rest(client, router):
    def script(request):
        bad = said(request) == "bad" and router.hanging.acquire(timeout=10)
        return [Abort(grpc.StatusCode.INVALID_ARGUMENT) if bad else HANG]

    router.script = script
    with pytest.raises(errors.InvalidRequestError, match="item 1 of the batch"):
        client.batch(["slow", "bad", *["later"] * 9], concurrency=2, progress=False)
    client.model()  # lets the asynchronous client's loop turn
    assert router.cancelled.acquire(timeout=10) and len(router.requests) <= 3


def test_an_http_url_is_refused_as_an_address():
    with pytest.raises(tercet.errors.InvalidRequestError, match="give the gRPC one"):
        tercet.Client("http://127.0.0.1:1")


def test_videos_come_from_paths_bytes_and_data_urls_and_keep_their_places(client, router, tmp_path):
    def shown():
        parts = router.request.chat.messages[0].content
        return [(part.WhichOneof("kind"), part.video.data or part.image.data or part.text) for part in parts]

    (path := tmp_path / "a.mp4").write_bytes(b"A")
    client.chat("?", images=b"I", videos=[path, str(path), b"B"], detail="low")
    assert shown() == [("image", b"I"), ("video", b"A"), ("video", b"A"), ("video", b"B"), ("text", "?")]
    assert router.request.chat.messages[0].content[1].video.low_detail
    inline = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,Qg=="}}
    client.chat([{"role": "user", "content": ["a", tercet.Video(path), b"I", inline]}])
    assert shown() == [("text", "a"), ("video", b"A"), ("image", b"I"), ("video", b"B")]
    client.batch(["?"], videos=[path], progress=False)
    assert shown() == [("video", b"A"), ("text", "?")]
    with pytest.raises(errors.InvalidRequestError, match="must be a data URL"):
        client.chat([{"role": "user", "content": [inline | {"video_url": str(path)}]}])


def test_open_files_are_read_whole_each_time_and_a_video_may_be_marked(client, router, tmp_path):
    (path := tmp_path / "a").write_bytes(data := b"1\n2\n")
    (written := io.BytesIO()).write(data)
    with path.open("rb") as file:
        for given in file, written, bytearray(data):
            client.chat([{"role": "user", "content": [given]}], images=given, videos=tercet.Video(given))
            parts = [(part.image.data, part.video.data) for part in router.request.chat.messages[0].content]
            assert parts == [(data, b""), (b"", data), (data, b"")]
    with pytest.raises(ValueError, match="one entry for each"):
        client.batch(["?"], images=path)


def test_a_data_url_may_be_spelt_as_over_http(client, router):
    for size in range(1, 7):
        data = b"\xfb\xff\xfe\xfb\xff\xfe"[:size]
        url = " DATA:image/png;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
        client.chat([{"role": "user", "content": [{"type": "image_url", "image_url": url}]}], images=url)
        assert [part.image.data for part in router.request.chat.messages[0].content] == [data, data]


@pytest.mark.parametrize(
    ("schema", "text", "parsed"),
    [(Bird, '{"wings": 2}', Bird(2)), (list[Pet], '[{"legs": 4}]', [Pet(legs=4)]), (bool, "true", True),
     ({"enum": [10**30 + 1]}, str(10**30 + 1), 10**30 + 1)],
)  # fmt: skip
def test_any_type_that_pydantic_knows_is_a_schema_and_integers_stay_exact(client, router, schema, text, parsed):
    router.script = [piece(text, finish_reason=api.STOP)]
    assert client.chat("?", schema=schema).parsed == parsed
    validator = jsonschema.Draft202012Validator(json.loads(router.request.grammar.json_schema))
    assert validator.is_valid(json.loads(text)) and not validator.is_valid({"wings": "two"})


def test_a_reply_can_be_pickled(client, router):
    router.script = [piece("1", tool_calls=[api.ToolCall(id="c")], logprobs=[api.Logprob()], finish_reason=api.STOP)]
    reply = client.chat("?", schema=int)
    copy = pickle.loads(pickle.dumps(reply))
    assert copy == reply and (copy.parsed, copy.tool_calls[0].id, copy.usage.prompt_tokens) == (1, "c", 7)


@pytest.mark.parametrize(("tls", "says"), [("", "empty"), (__file__, "no PEM"), ("missing.pem", "No such file")])
def test_tls_needs_a_certificate_to_trust(router, tls, says):
    with pytest.raises(errors.InvalidRequestError, match=says):
        tercet.Client(router.address, tls=tls)
