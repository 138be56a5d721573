from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tools.programs import find

# Otherwise the browser calls its makers' servers, and the tests talk to loopback only.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, because Playwright holds the thread's event loop."""
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, mesh):
    """Signed in as the admin. A script error, a blocked resource or a foreign request fails it."""
    faults = []
    with browser.new_context(base_url=mesh.http_url) as context:
        context.set_default_timeout(PATIENCE_MS)
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        opened.on("request", lambda sent: sent.url.startswith(mesh.http_url) or faults.append(sent))
        opened.goto(mesh.console_link)
        yield opened
    assert not faults
