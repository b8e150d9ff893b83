"""Actions and logging in, in real Chromium."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import start_dashboard

TOKEN = "0123456789abcdef"
PREFIX = "/ops/postroad"
# Unlike Playwright's own clicks, these wait for no response, and cannot land on the next page.
CLICK = "button => button.click()"
DOUBLE_CLICK = "button => { button.click(); setTimeout(() => button.click(), 20); }"


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def test_each_action_does_what_the_page_says_once(site, rig, page):
    site.use_store()
    site.deploy(attempts=1, groups={"audit": {"once": True}})
    site.worker()
    for n, step in enumerate(["reject:HTTP 400"] * 2 + ["fail_until:fixed"] * 2):
        site.work.enqueue(n, script=[step])
    kept = site.work.enqueue(5, script=["reject:HTTP 503"])
    site.app.publish(Changed(9))
    until(lambda: site.stats().dead == 5 and site.done() == [9])
    client, notice = start_dashboard(site), page.get_by_role("status")
    url, letter = client.url, f"/dead/shop.work/letter?id={kept.id}"

    page.goto(f"{url}/dead/shop.work")
    press(page.locator(".group", has_text="HTTP 400"), "Delete 2")
    page.get_by_role("button", name="Delete 2 dead letters").evaluate(DOUBLE_CLICK)
    expect(notice).to_have_text("Deleted 2 dead letters.")
    site.open("fixed")
    press(page.locator(".group", has_text="fails for now"), "Redrive 2")
    press(page, "Redrive 2 dead letters")
    expect(notice).to_have_text("Redrove 2 dead letters.")

    page.get_by_role("link", name=kept.id).click()
    page.get_by_label("Payload").fill(json.dumps({"n": 6, "script": ["reject:still wrong"]}))
    press(page, "Redrive")
    expect(notice).to_have_text("Edited and redrove 1 dead letter.")
    until(lambda: "still wrong" in client.get(letter).text)

    tabs = [page, page.context.new_page()]
    for tab in tabs:
        tab.goto(url + letter)
        expect(tab.locator("section", has_text="Original payload")).to_contain_text("HTTP 503")
        tab.get_by_label("Payload").fill('{"n": 7}')
    for tab in tabs:
        tab.get_by_role("button", name="Redrive as edited").evaluate(CLICK)
    answers = [
        tab.get_by_text("Edited and redrove").or_(tab.get_by_text("since you opened it"))
        for tab in tabs
    ]
    assert sorted(answer.inner_text() for answer in answers) == [
        "Edited and redrove 1 dead letter.",
        "The letter has been redriven or deleted since you opened it.",
    ]
    tabs[1].close()
    site.wait_done([2, 3, 7])

    page.goto(f"{url}/queues/shop.audit")
    for action in ("Pause", "Resume"):
        press(page, action)
        expect(notice).to_have_text(f"{action}d shop.audit.")
    if rig.features.replay:
        page.get_by_label("Since").fill("earliest")
        press(page, "Preview replay")
        press(page, "Replay 1 event")
        expect(notice).to_contain_text("Replayed 1 event. No handler will run for 1 of the 1")
    until(lambda: site.stats().dead == site.stats().ready == 0)
    assert sorted(site.done()) == [2, 3, 7, 9]


@pytest.fixture
def proxy(site):
    """The URL of a dashboard with a token, behind a proxy that removes `PREFIX` and sets Host."""
    port = start_dashboard(site, env={"POSTROAD_DASHBOARD_TOKEN": TOKEN}).port

    class Forwarder(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers) | {"Host": "dashboard", "X-Forwarded-Prefix": PREFIX}
            with closing(HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(self.command, self.path.removeprefix(PREFIX), body, headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                return self.wfile.write(response.read())

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        server.shutdown()


@pytest.mark.on("sqlite")
def test_logging_in_behind_a_proxy_keeps_the_link_and_the_prefix(site, proxy, page):
    site.work.enqueue(1)
    link = f"{proxy}/dead/shop.work?search=order_id%3D42"
    page.goto(link)
    for token in ("a wrong one", TOKEN):
        page.get_by_label("Token").fill(token)
        press(page, "Log in")
    expect(page).to_have_url(link)
    [session] = (each for each in page.context.cookies() if "session" in each["name"])
    assert (session["path"], session["httpOnly"]) == (PREFIX, True)

    page.get_by_role("link", name="shop.work").click()
    press(page, "Pause")
    expect(page.get_by_role("status")).to_have_text("Paused shop.work.")
    press(page, "Log out")
    expect(page.get_by_role("status")).to_have_text("You have logged out.")
    expect(page).to_have_url(f"{proxy}/login")
