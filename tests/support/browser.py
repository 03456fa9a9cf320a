"""Chromium, kept off the network, on a gateway's page."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

_OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def start_browser():
    chromium = program("chromium")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=_OFFLINE) as browser,
    ):
        yield browser


@contextlib.contextmanager
def visit(browser, url, **options):
    """The page must throw nothing, break no rule of its policy, and ask for nothing from elsewhere."""
    faults, fetched = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        yield page
    assert not faults and all(address.startswith((f"{url}/", "data:")) for address in fetched)
