"""The page in Chromium, served by a real gateway before a scripted router."""

import json

import grpc
import pytest
from playwright.sync_api import expect

from tercet_proto import inference_pb2 as api
from tests.gateway.mock import HANG, Abort, Router, piece, start_gateway
from tests.support.browser import start_browser, visit
from tests.support.pictures import PHOTO
from tests.support.video_files import film, gif, scenes

MARKUP = (
    '<img src="/nothing" onerror="document.title=1"><script>document.title=2</script> &amp; **é🙂**\n\ndata: [DONE]'
)


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser


@pytest.fixture
def router():
    with Router() as router:
        yield router


@pytest.fixture
def page(browser, router):
    with start_gateway(router) as gateway, visit(browser, gateway.url) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        yield page


def test_the_cards_follow_the_cluster(page, router):
    busy = {"requests": 7, "pages_held": 250, "pages_total": 1000, "transport": "rdma", "bandwidth": 23.4e9}
    router.workers = [
        api.WorkerStatus(id="d10", roles="d", state="draining", host="10.0.0.2", device="cuda:0,cuda:1", **busy),
        api.WorkerStatus(id="d2", roles="d", state="ready", host="10.0.0.2"),
        api.WorkerStatus(id=MARKUP, roles="ep", state="ready", host="10.0.0.1"),
    ]
    expect(page.locator(".worker h3")).to_have_text([MARKUP, "d2", "d10"])
    expect(page.locator("#summary")).to_have_text("3 workers on 2 hosts")
    card = page.locator(".worker").last
    for fact in "draining", "7 requests", "250 of 1,000 pages", "RDMA at 23.4 GB/s", "cuda:0,cuda:1 on 10.0.0.2":
        expect(card).to_contain_text(fact)
    expect(card.locator(".track i")).to_have_attribute("style", "left: 0%; width: 25%;")

    router.server.stop(0)
    expect(page.get_by_role("status")).to_have_text("Not ready")
    expect(page.locator("#summary")).to_have_text("No router answers")


def test_the_playground_sends_what_was_typed_and_shows_ranked_answers_as_text(page, router):
    timings = [
        api.Timing(stage="prefill", start=0, seconds=0.5, worker="p0", attempt=1),
        api.Timing(stage="transfer", start=0.25, seconds=0.01, worker="d0", attempt=1, bytes=1500),
        api.Timing(stage="transfer", start=0.5, seconds=0.02, worker="d0", attempt=1, bytes=1500),
        api.Timing(stage="decode", start=1, seconds=1, worker="d1", attempt=2),
    ]
    router.script = [
        piece(MARKUP[:9]),
        piece("second", index=1, finish_reason=api.LENGTH, score=-1.5),
        piece(MARKUP[9:], finish_reason=api.STOP, score=-0.25),
    ]
    router.last.timings.extend(timings)
    schema = '{"properties": {"2": {"const": 9007199254740993}, "1": {"const": "é"}}}'
    page.get_by_label("Image").set_input_files({"name": "<b>cat", "mimeType": "", "buffer": PHOTO})
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("JSON schema").fill(f"\ufeff{schema}\n")
    page.get_by_label("Beam width").fill("2")
    page.get_by_role("button", name="Send").click()

    expect(page.locator(".total")).to_contain_text("2 s in the cluster")
    image, text = router.request.chat.messages[0].content
    assert (image.image.data, image.image.low_detail, text.text) == (PHOTO, True, MARKUP)
    assert json.dumps(json.loads(router.request.grammar.json_schema)) == json.dumps(json.loads(schema))
    assert router.request.HasField("beams") and router.request.n == 2 and router.request.timings
    assert page.locator("#answers .text").all_text_contents() == [MARKUP, "second"]
    assert page.locator("#answers .score").all_text_contents() == ["-0.250", "-1.500"]
    expect(page.locator("#answers li").last).to_contain_text("cut off")
    assert page.title() == "Tercet" and not page.locator("#answers img, #answers script, #drop b").count()
    rows = page.locator("#timeline :is(.stage, h4)").all_text_contents()
    assert rows == ["Prefillp0500 ms", "Transfer 3 kBd030 ms", "Attempt 2", "Decoded11 s"]
    expect(page.locator(".stage.decode i")).to_have_attribute("style", "left: 50%; width: 50%;")


def test_a_fault_is_named_and_stop_cancels_the_request(page, router):
    send, alert = page.get_by_role("button", name="Send"), page.get_by_role("alert")
    page.get_by_label("JSON schema").fill("{nope}")
    send.click()
    expect(alert).to_contain_text("The schema is not JSON")
    assert not router.requests

    page.get_by_label("JSON schema").fill("")
    page.get_by_label("Beam width").fill("1")
    router.refusal = Abort(grpc.StatusCode.INVALID_ARGUMENT, MARKUP)
    send.click()
    expect(alert).to_have_text(MARKUP)
    assert not router.request.HasField("beams") and not router.request.HasField("grammar")

    router.refusal, router.script = None, [piece("So"), Abort(grpc.StatusCode.UNAVAILABLE, "It has gone.")]
    send.click()
    expect(alert).to_have_text("It has gone.")

    router.script = [piece("So far"), HANG]
    send.click()
    expect(page.locator("#answers .text")).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    expect(send).to_be_visible()
    assert router.cancelled.acquire(timeout=60) and not alert.count()


def test_the_playground_offers_what_the_model_takes(browser, router):
    router.model.takes_videos = True
    with start_gateway(router) as gateway, visit(browser, gateway.url) as page:
        expect(page.locator("#drop")).to_contain_text("or a video")
        page.get_by_label("Image").set_input_files({"name": "a.mp4", "mimeType": "video/mp4", "buffer": b"frames"})
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answers .text")).to_have_text("Hi there")
        assert router.request.chat.messages[0].content[0].video.data == b"frames"
    router.model = api.Model(name="plain")
    with start_gateway(router) as gateway, visit(browser, gateway.url) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Prompt").fill("Once")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answers .text")).to_have_text("Hi there")
        assert router.request.prompt == "Once" and page.locator("#drop").is_hidden()


def test_a_file_of_no_known_type_is_sent_as_what_it_holds(page, router):
    frames = scenes(0, 3)
    videos = [film(frames, kind) for kind in ("mp4", "matroska", "avi", "flv", "asf", "mpeg", "mpegts")]
    videos.append(film(frames, "mpegts", mpegts_m2ts_mode="1"))
    images = [gif(frames), b"\0\0\0\x18ftypheic"]
    for number, data in enumerate(videos + images):
        router.script = [piece(str(number), finish_reason=api.STOP)]
        page.get_by_label("Image").set_input_files({"name": "00001.MTS", "mimeType": "model/vnd.mts", "buffer": data})
        page.get_by_label("Prompt").press("Control+Enter")
        expect(page.locator("#answers[aria-busy=false] .text")).to_have_text(str(number))
        part = router.request.chat.messages[0].content[0]
        assert (part.video if data in videos else part.image).data == data


def test_a_file_that_is_too_large_is_called_so(browser, router, tmp_path):
    with (huge := tmp_path / "huge.mp4").open("wb") as file:
        file.truncate(450_000_000)
    with start_gateway(router, max_request_bytes=4000) as gateway, visit(browser, gateway.url) as page:
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Image").set_input_files({"name": "a.mp4", "mimeType": "video/mp4", "buffer": bytes(3300)})
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("larger than 4,000 bytes")
        expect(page.get_by_role("alert")).to_contain_text("3,300 bytes, and is sent as base64, which makes it 4,400")
        page.get_by_label("Image").set_input_files(huge)
        expect(page.get_by_role("alert")).to_contain_text("huge.mp4 is too large: it has 450 MB")


def test_the_page_shows_nothing_without_the_key_and_keeps_it_out_of_addresses_and_cookies(browser, router):
    with start_gateway(router, api_key="sesame") as gateway, visit(browser, gateway.url) as page:
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        assert "org/model" not in page.content() and "epd-1" not in page.content()

        page.get_by_label("API key").fill(" sesame ")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("org/model")
        page.reload()
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answers .text")).to_have_text("Hi there")
        assert "sesame" not in page.url + json.dumps(page.context.storage_state())

        page.get_by_role("button", name="Forget the key").click()
        expect(page.get_by_role("status")).to_have_text("Locked")
        assert "epd-1" not in page.content()
