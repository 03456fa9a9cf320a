"""tercet chat, status and batch, as processes."""

import json
import os
import pty
import signal
import subprocess
import sys

import grpc
import pytest
from typer.testing import CliRunner

from tercet.cli import app
from tercet_common.errors import InvalidRequestError, UnavailableError
from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, Abort, piece, start_gateway

TERCET = [sys.executable, "-m", "tercet"]


def run(*words, **options):
    return subprocess.run([*TERCET, *map(str, words)], capture_output=True, text=True, timeout=60, **options)


def test_chat_sends_an_image_beams_and_a_schema_as_an_editor_saved_it(router, tmp_path):
    (image := tmp_path / "a.png").write_bytes(b"1")
    (schema := tmp_path / "s.json").write_text('{"type": "object"}\r\n', "utf-16")
    done = run("chat", "--image", image, "--beams", 4, "--schema", schema, "--address", router.address, input="Who?\n")
    assert (done.returncode, done.stdout) == (0, "Hi there\n")
    assert [part.text or part.image.data for part in router.request.chat.messages[0].content] == [b"1", "Who?"]
    assert (router.request.beams.width, router.request.grammar.json_schema) == (4, '{"type":"object"}')


def here(*words, input=b""):
    """In this process, which is quicker."""
    return CliRunner().invoke(app, list(map(str, words)), input, catch_exceptions=False).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_puts_piped_text_before_its_message(router, encoding):
    for piped, sent in ("  café\nau lait\n", "  café\nau lait\n\nSummarise"), ("", "Summarise"):
        here("chat", "Summarise", "--address", router.address, input=piped.encode(encoding))
        assert [part.text for part in router.request.chat.messages[0].content] == [sent]


@pytest.mark.parametrize(
    ("words", "piped", "says"),
    [
        ([], b"caf\xe9", "Standard input is not UTF-8 at byte 3"),
        (["caf\udce9"], b"", "not valid UTF-8.*caf"),
        (["Hi", "--system", "caf\udce9"], b"", "not valid UTF-8.*caf"),
        (["Hi", "--schema", ""], b"", "--schema needs JSON"),
    ],
    ids=range(4),
)
def test_chat_names_what_it_cannot_read(router, words, piped, says):
    with pytest.raises(InvalidRequestError, match=says):
        here("chat", *words, "--address", router.address, input=piped)


def test_status_says_that_a_model_takes_videos(router):
    router.model.takes_videos = True
    assert "text, images and videos" in here("status", "--address", router.address)


def test_at_a_terminal_chat_keeps_the_conversation_and_disarms_escapes(router):
    router.script = [piece("\x1b]0;title\x07Hi", finish_reason=api.STOP)]
    ours, theirs = pty.openpty()
    with subprocess.Popen([*TERCET, "chat", "--address", router.address], stdin=theirs, stdout=theirs) as chat:
        screen = b""
        for prompts, keys in enumerate([b"One\n", b"Two\n", b"\x04"], 1):
            while screen.count(b"> ") < prompts:
                screen += os.read(ours, 4096)
            os.write(ours, keys)
    os.close(ours)
    os.close(theirs)
    assert chat.returncode == 0 and b"]0;title" in screen and b"\x1b]0;" not in screen
    assert [message.role for message in router.request.chat.messages] == ["user", "assistant", "user"]


@pytest.mark.parametrize(("flag", "value"), [("--image", "missing.png"), ("--schema", "{nope")])
def test_chat_names_a_bad_flag(router, flag, value):
    done = run("chat", "Hi", flag, value, "--address", router.address)
    assert done.returncode == 1 and done.stderr.startswith(f"tercet: {flag}")


def test_status_lists_workers_and_fails_without_a_role_or_a_server(router):
    done = run("status", "--address", router.address)
    assert done.returncode == 0 and all(word in done.stdout for word in ("org/model", "epd-1", "ready", "0/9"))
    router.workers[0].roles = "ep"
    assert "No decode worker" in run("status", "--address", router.address).stderr
    router.server.stop(0).wait()
    done = run("status", "--address", router.address)
    assert done.returncode == 1 and f"No server answers at {router.address}" in done.stderr


def line(name, **changes):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": name}} | changes
    )


def results(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def answers(path):
    good = [each for each in results(path) if each["response"] and each["response"]["status_code"] == 200]
    return sorted((each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in good)


def echo(request):
    return [piece(request.prompt.upper(), finish_reason=api.STOP)]


@pytest.fixture
def batch(router, tmp_path):
    router.script = echo
    with start_gateway(router) as gateway:
        yield ["batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--url", gateway.url]


def test_batch_reports_bad_lines_and_answers_the_others(batch, router):
    _, source, output, *_ = batch
    lines = [line("a"), "{broken", "", line("b", url="/v1/embeddings"), line("a"), line("c", body={"n": -1}), line("d")]
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    done = run(*batch)
    assert done.returncode == 1 and answers(output) == [("a", "A"), ("d", "D")] and len(results(output)) == 6
    assert all(f"line {number}: " in done.stderr for number in (2, 4, 5, 6))
    source.write_text("\n".join([line("a"), line("b"), line("c"), line("d")]))
    done = run(*batch)
    assert done.returncode == 0 and "2 answered, 2 kept" in done.stderr
    assert len(answers(output)) == len(results(output)) == len(router.requests) == 4


def test_batch_resumes_after_a_kill_and_a_torn_line(batch, router):
    _, source, output, *_ = batch
    source.write_text("\n".join(map(line, "abcde")))
    router.script = lambda request: [HANG] if request.prompt == "c" else echo(request)
    with subprocess.Popen([*TERCET, *batch, "--concurrency", "1"]) as first:
        try:
            assert router.hanging.acquire(timeout=60)
            assert "Another run" in run(*batch).stderr
        finally:
            first.send_signal(signal.SIGKILL)
    output.write_bytes(output.read_bytes()[:-20])
    busy = iter([grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE])
    router.script = lambda request: [Abort(code)] if (code := next(busy, None)) else echo(request)
    assert "4 answered, 1 kept" in run(*batch).stderr
    assert answers(output) == list(zip("abcde", "ABCDE", strict=True)) and len(results(output)) == 5
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_batch_never_overwrites_other_work(batch):
    _, source, output, *flags = batch
    source.write_text(line("a"))
    assert "other than results" in run("batch", source, source, *flags).stderr and source.read_text() == line("a")
    run(*batch)
    source.write_text(line("a", body={"prompt": "changed"}))
    assert "answers to other requests" in run(*batch).stderr and answers(output) == [("a", "A")]


def test_batch_keeps_long_integers_and_names_a_file_that_is_no_certificate(batch, router):
    batch[1].write_text(line("a", body={"prompt": "a", "guided_json": {"const": 10**30 + 1}}))
    with pytest.raises(InvalidRequestError, match="holds no PEM certificate"):
        here(*batch, "--tls-ca", __file__)
    here(*batch)
    assert json.loads(router.request.grammar.json_schema) == {"const": 10**30 + 1}


def test_batch_keeps_the_long_integers_that_a_response_repeats(batch):
    tools = [{"type": "function", "name": "f", "parameters": {"const": 10**30 + 1}}]
    batch[1].write_text(line("a", url="/v1/responses", body={"input": "a", "tools": tools}))
    here(*batch)
    assert results(batch[2])[0]["response"]["body"]["tools"] == tools


def test_batch_tells_a_refused_certificate_from_a_missing_server(router, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    key, cert, source = tmp_path / "key.pem", tmp_path / "cert.pem", tmp_path / "in.jsonl"
    subprocess.run([*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    source.write_text(line("a"))
    with (
        start_gateway(router, tls_cert=str(cert), tls_key=str(key)) as gateway,
        pytest.raises(UnavailableError, match=r"^The certificate of .* is refused: self.signed.*--tls-ca"),
    ):
        here("batch", source, tmp_path / "out.jsonl", "--url", gateway.url)
