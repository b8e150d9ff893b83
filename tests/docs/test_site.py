"""The site that `make docs` has built."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from tests.support.processes import ROOT
from tests.support.programs import installed

pytestmark = pytest.mark.docs

SITE = ROOT / "site"


def test_the_reference_lists_exactly_the_public_api():
    pinned = (ROOT / "tests/unit/public_api.txt").read_text().splitlines()
    public = {line for line in pinned if re.fullmatch(r"postroad(\.[a-zA-Z]\w*)+", line)}
    page = (SITE / "api/index.html").read_text()
    shown = set(re.findall(r'<h\d id="(postroad\.[\w.]+)"', page))
    assert shown <= public
    for name in public - shown:  # A field has no heading, and is listed under its class.
        owner, _, field = name.rpartition(".")
        assert owner in shown, name
        section = page.split(f'<h2 id="{owner}"')[1].split("<h2")[0]
        assert re.search(rf"<b><code>(<[^>]+>)*{field}<", section), name


def test_no_page_loads_anything_from_another_host():
    pages = "".join(page.read_text() for page in SITE.rglob("*.html"))
    loaded = re.findall(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="([^"]*)"', pages)
    assert loaded
    assert [url for url in loaded if "//" in url] == []


@pytest.fixture
def site_url():
    handler = partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_search_finds_an_option_and_a_method(site_url):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=installed("chromium")).new_page()
        page.set_default_timeout(120_000)
        page.goto(site_url)
        for word, target in {"tenant_rate": "tenants/", "asignal": "api/"}.items():
            page.get_by_role("textbox", name="Search").fill("")
            page.get_by_role("textbox", name="Search").press_sequentially(word)
            found = page.locator(f'.md-search-result a[href^="{site_url}{target}?h={word}"]')
            found.first.wait_for()
