"""Image URLs. Every connection that these tests could make goes to their own server on loopback."""

import asyncio
import base64
import contextlib
import ipaddress
import socket
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from aiohttp.abc import AbstractResolver

from tercet_common.errors import InvalidRequestError
from tercet_common.settings import Settings
from tercet_gateway import images
from tests.gateway.mock import start_gateway

DATA = bytes(range(256)) * 2 + b"\xfb\xff"
CODE = base64.b64encode(DATA).decode()
ALLOWED = {"image_network": ["127.0.0.1/32"]}


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        if kind == "stall":
            self.server.over.wait(10)
            return
        location = {"hops": f"/hops/{rest[1:]}" if rest else None, "to": rest}.get(kind)
        self.send_response(302 if location else 404 if kind == "missing" else 200)
        if location:
            self.send_header("Location", location)
        if kind == "bomb":
            self.send_header("Content-Encoding", "deflate")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(zlib.compress(bytes(1 << 22)) if kind == "bomb" else DATA)
            while kind == "endless":
                self.wfile.write(DATA)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def pages(host):
    with ThreadingHTTPServer((host, 0), Pages) as server:
        server.seen, server.over, server.url = [], threading.Event(), f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


@pytest.fixture
def site():
    with pages("127.0.0.1") as server:
        yield server


class Loopback(AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


def load(*urls, **fields):
    async def run():
        async with contextlib.aclosing(images.Images(Settings(model="unused", **fields), Loopback())) as loader:
            return await loader.load({f"url{index}": url for index, url in enumerate(urls)})

    return asyncio.run(run())


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{CODE}",
        f" DATA:image/jpeg;charset=utf-8;BASE64,{CODE}\n",
        f"data:;base64,{base64.encodebytes(DATA).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(CODE, safe='')}",
    ],
    ids=["plain", "charset", "wrapped", "url-safe", "escaped"],
)
def test_a_data_url_is_read_however_it_is_spelt(url):
    assert load(url) == [DATA]


@pytest.mark.parametrize(
    ("url", "says"),
    [
        (f"data:image/png;base64,b'{CODE}'", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (f"data:image/png,{CODE}", "must have the form"),
        (CODE, "must start with"),
        ("cat.jpg", "must start with"),
        ("http://", "not a valid"),
        ("http://[", "not a valid"),
    ],
    ids=range(7),
)
def test_a_broken_url_is_refused_with_its_field(url, says):
    with pytest.raises(InvalidRequestError, match=says) as raised:
        load(f"data:;base64,{CODE}", url)
    assert raised.value.field == "url1"


@pytest.mark.parametrize("host", ["127.0.0.1", "pictures.example", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_a_non_public_address_is_never_connected_to_whatever_its_name(site, host):
    with pytest.raises(InvalidRequestError, match=r"not public|not a valid"):
        load(f"http://{host}:{site.server_port}/cat")
    assert not site.seen


def test_addresses_are_judged_by_what_they_wrap():
    """This only classifies text; nothing is connected to."""
    refused = "10.0.0.1 100.64.0.1 169.254.0.1 0.0.0.0 224.0.0.1 ::1 :: fe80::1%1 fd00::1 fec0::1 ::ffff:10.0.0.1"
    for host in [*refused.split(), "64:ff9b::10.0.0.1", "2002:a00:1::", "::10.0.0.1"]:
        assert not images.may_fetch(host, []), host
    assert all(images.may_fetch(host, []) for host in ("93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"))
    assert images.may_fetch("::ffff:10.0.0.1", [ipaddress.ip_network("10.0.0.0/8")])


def test_a_redirect_is_judged_again(site):
    with pages("127.0.0.2") as inner, pytest.raises(InvalidRequestError, match="not public"):
        load(f"{site.url}/to/{inner.url}/cat", **ALLOWED)
    assert len(site.seen) == 1 and not inner.seen


def test_an_allowed_network_is_fetched_from_over_three_redirects(site):
    assert load(f"http://pictures.example:{site.server_port}/cat", f"{site.url}/hops/123", **ALLOWED) == [DATA, DATA]


@pytest.mark.parametrize(
    ("path", "says"),
    [("hops/1234", "more than 3 times"), ("missing", "status 404"), ("endless", "100,000 bytes"),
     ("bomb", "100,000 bytes"), ("to/file:///cat.jpg", "not a valid")],
)  # fmt: skip
def test_a_fetch_that_goes_wrong_names_the_cause(site, path, says):
    with pytest.raises(InvalidRequestError, match=says):
        load(f"{site.url}/{path}", max_request_bytes=100_000, **ALLOWED)


def test_a_fetch_has_a_time_limit(site, monkeypatch):
    monkeypatch.setattr(images, "FETCH_SECONDS", 0.2)
    with pytest.raises(InvalidRequestError, match=r"0\.2 seconds"):
        load(f"{site.url}/stall", **ALLOWED)


def test_images_are_counted_before_any_is_fetched_and_share_one_size_limit(site):
    with pytest.raises(InvalidRequestError, match="at most 2 images"):
        load(*[f"{site.url}/cat"] * 3, max_images=2, **ALLOWED)
    assert not site.seen
    with pytest.raises(InvalidRequestError, match="1,024 bytes"):
        load(*[f"{site.url}/cat"] * 2, max_request_bytes=1024, **ALLOWED)


def test_files_are_read_only_from_the_operators_folder(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    (inside := folder / "a cat.png").write_bytes(DATA)
    (outside := tmp_path / "pictures.txt").write_bytes(b"private")
    (folder / "link").symlink_to(outside)
    assert load(inside.as_uri(), image_folder=str(folder)) == [DATA]
    with pytest.raises(InvalidRequestError, match="--image-folder"):
        load(inside.as_uri())
    for url in (
        outside.as_uri(),
        *(f"{folder.as_uri()}/{name}" for name in ("../pictures.txt", "link", "none", "%00", "")),
    ):
        with pytest.raises(InvalidRequestError, match="no such readable file"):
            load(url, image_folder=str(folder))


def test_images_keep_their_places_among_the_text(router, site):
    content = [
        {"type": "image_url", "image_url": {"url": f"{site.url}/cat", "detail": "low"}},
        {"type": "text", "text": "or"},
        {"type": "image_url", "image_url": "data:;base64,QQ=="},
    ]
    with start_gateway(router, **ALLOWED) as gateway:
        assert gateway.chat(messages=[{"role": "user", "content": content}]).status == 200
    first, text, second = router.request.chat.messages[0].content
    assert (first.image.data, first.image.low_detail, text.text) == (DATA, True, "or")
    assert (second.image.data, second.image.low_detail) == (b"A", False)


def test_videos_reach_the_router_in_their_places_under_the_guards_of_images(router, tmp_path):
    def part(url, kind="video", **more):
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **more}}

    def chat(*parts):
        return gateway.chat(messages=[{"role": "user", "content": parts}])

    (inside := tmp_path / "served").mkdir()
    for folder in (inside, tmp_path):
        (folder / "a.mp4").write_bytes(b"A")
    inline = f"data:video/mp4;base64,{CODE}"
    with start_gateway(router, image_folder=str(inside), max_images=1, max_videos=2) as gateway:
        assert chat(part(inline, detail="low"), part(inline, "image"), part((inside / "a.mp4").as_uri())).status == 200
        first, second, third = router.request.chat.messages[0].content
        assert (first.video.data, first.video.low_detail, second.image.data, third.video.data) == (
            DATA,
            True,
            DATA,
            b"A",
        )
        reply = gateway.respond(input=[{"role": "user", "content": [{"type": "input_video", "video_url": inline}]}])
        assert reply.status == 200 and router.request.chat.messages[0].content[0].video.data == DATA
        for parts, says in [
            ([part(inline)] * 3, "at most 2 videos (--max-videos)"),
            ([part((tmp_path / "a.mp4").as_uri())], "no such readable file"),
            ([part(f"{gateway.url}/live")], "the video could not be fetched: its address is not public"),
        ]:
            error = chat(*parts).error
            assert says in error["message"] and error["param"] == f"messages[0].content[{len(parts) - 1}].video_url"
