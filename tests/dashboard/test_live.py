"""What only a browser shows: live figures, outages, contrast, and the width of a phone."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from postroad.admin.queues import no_progress, remove_queue
from postroad.runtime import io_thread
from tests.admin.shop import Shop
from tests.support.scenario import Changed
from tests.support.web import start_dashboard

pytestmark = pytest.mark.on("sqlite")

MARKUP = "<img id=planted src=x>" + "w" * 80
LOWEST_CONTRAST = Path(__file__).with_name("lowest_contrast.js").read_text()


def remove_the_queue(site):
    connections = site.app._registry.connections()
    io_thread.run(remove_queue(connections, site.work._handler.spec, no_progress))


def test_figures_stay_live_beside_the_focus_and_a_selection_is_marked(site, page):
    site.work.enqueue(1)
    page.goto(f"{start_dashboard(site).url}/queues/shop.work")
    ready, pause = page.locator(".figures dd").first, page.get_by_role("button", name="Pause")
    pause.focus()
    site.work.enqueue(2)
    expect(ready).to_have_text("2")
    expect(pause).to_be_focused()

    ready.select_text()
    site.work.enqueue(3)
    expect(page.get_by_role("link", name="Waiting 3")).to_be_visible()
    expect(page.locator(".held")).to_have_text("2")
    page.evaluate("getSelection().empty()")
    expect(ready).to_have_text("3")
    expect(page.locator(".held")).to_have_count(0)


def test_a_page_says_why_it_is_old_and_an_error_page_recovers(site, page):
    env = {"POSTROAD_DASHBOARD_TOKEN": "0123456789abcdef"}
    page.goto(f"{start_dashboard(site, env=env).url}/queues/shop.work")
    page.locator("[name=token]").fill(*env.values())
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("broker.db does not exist")
    site.work.enqueue(1)
    expect(page.locator("h1")).to_have_text("shop.work")

    banner = page.locator("#stale")
    remove_the_queue(site)
    expect(banner).to_contain_text("shop.work")
    page.context.clear_cookies()
    expect(banner).to_contain_text("Your session has ended")
    page.context.set_offline(True)
    expect(banner).to_contain_text("The dashboard does not answer")


def test_a_refused_action_keeps_its_reason(site, page):
    site.work.enqueue(1)
    page.goto(f"{start_dashboard(site).url}/queues/shop.work")
    remove_the_queue(site)
    page.get_by_role("button", name="Pause").click()
    reason = page.locator("#error").inner_text()
    for _ in range(2):  # The second request shows that the first one's answer has been applied.
        page.wait_for_event("request", lambda request: request.resource_type == "fetch")
    assert page.locator("#error").inner_text() == reason


@pytest.fixture
def dead_workflow(site):
    """This runs an event loop, which is not possible once the browser has started."""
    shop = Shop(site)
    shop.declined = {1}
    shop.pay.using(id=MARKUP).enqueue([1, 2], MARKUP)
    shop.work_until_dead({"shop.card.charge": 1, "shop.order.pay": 1})


def test_every_page_is_legible_and_fits_a_phone(site, dead_workflow, page):
    site.deploy(tenant="pad", keep_result=True, groups={"audit": {}})
    site.work.schedule(MARKUP, every="1d").save()
    site.worker("--only=shop.audit")
    site.app.publish(Changed(1))
    site.work.enqueue(1, pad=MARKUP)
    url = start_dashboard(site).url
    page.set_viewport_size({"width": 360, "height": 700})
    for path, shown in {
        "/": "td[data-label=Delayed]",
        "/queues/shop.work": ".payload",
        f"/search?q={MARKUP}": ".payload",
        "/workflows": ".meter",
        f"/workflows/shop.order.pay?id={MARKUP}": ".arguments",
        "/schedules": "time",
        "/workers": ".links",
        "/map": "#routes",
    }.items():
        page.goto(url + path)
        expect(page.locator(shown).first).to_be_visible()
        assert page.locator("#planted").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (path, scheme)

    page.set_viewport_size({"width": 1200, "height": 700})
    page.locator(".diagram [data-event='thing.removed'] rect").hover()
    expect(page.locator("path.lit")).to_have_count(1)
