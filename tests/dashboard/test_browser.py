"""The dashboard in real Chromium."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from postroad import use_tid
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import start_dashboard

pytestmark = pytest.mark.on("sqlite")


def test_a_failed_order_is_found_traced_redriven_and_seen_to_succeed(site, page):
    site.deploy(groups={"billing": {"attempts": 2}})
    site.worker()
    site.app.publish(Changed(41, "order-41", ["reject:no such card"]))
    site.app.publish(Changed(42, "order-42", ["fail_until:fixed", "enqueue"]))
    page.goto(start_dashboard(site).url)

    page.get_by_role("row", name="shop.billing").locator("a.bad", has_text="2").click()
    page.get_by_role("searchbox").fill("order-42")
    page.keyboard.press("Enter")
    expect(page.locator(".group")).to_have_count(1)
    page.get_by_role("row", name="order-42").get_by_role("link", name="Trace").click()
    expect(page.locator(".detail", has_text="ValueError: 42 fails for now")).to_have_count(2)

    page.get_by_role("link", name="dead →").click()
    expect(page.locator("pre")).to_contain_text("raise ValueError")
    site.open("fixed")
    page.get_by_role("button", name="Redrive", exact=True).click()
    expect(page.get_by_role("status")).to_have_text("Redrove 1 dead letter.")
    expect(page.locator(".lane .tag")).to_have_text(["done", "done"])  # Without a reload.
    assert site.done() == [42, 43]


def test_markup_and_escapes_stay_text(site, page):
    markup = "\"'></textarea><img id=planted src=x>"
    site.deploy(key="key")
    site.worker()
    with use_tid(markup):
        site.work.using(id=markup).enqueue(1, markup, [f"reject:{markup}\x1b[2J\u202e"], markup)
    until(lambda: site.stats().dead)
    url = start_dashboard(site).url
    for path in (
        "/dead",
        "/queues/shop.work",
        f"/dead/shop.work?{urlencode({'search': markup})}",
        f"/dead/shop.work/letter?{urlencode({'id': markup})}",
        f"/trace?{urlencode({'q': markup})}",
    ):
        page.goto(url + path)
        expect(page.locator("main")).to_contain_text(rf"{markup}\x1b[2J\u202e")
        assert page.locator("#planted").count() == 0
        assert not {"\x1b", "\u202e"} & set(page.content())

    page.goto(f"{url}/dead/shop.work")
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("cell").first).to_contain_text(rf"{markup}\x1b[2J\u202e")
    page.get_by_role("button", name="Delete 1 dead letter").click()
    expect(page.get_by_role("status")).to_have_text("Deleted 1 dead letter.")
