"""The pages that say how things stand: queues, workers, schedules, traces and the map."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from postroad import App, event
from postroad.admin import Admin
from postroad.runtime import io_thread
from tests.dashboard.visitor import Visitor
from tests.support.inline import work_until
from tests.support.scenario import Changed
from tests.support.waiting import until

on_sqlite = pytest.mark.on("sqlite")


@on_sqlite
def test_calls_that_fail_do_not_count_as_handled(site):
    site.deploy(attempts=100_000, tasks={"idle": {}})
    site.work.enqueue(1, script=["fail_until:never"])
    site.worker()
    page = Visitor(site)
    until(lambda: re.search(r"Errors (?!0/s)[\d.]+/s failed", page.open("/", sort="failed").text))
    assert "Rate 0/s handled" in page.text
    assert [row.split()[0] for row in page.rows()] == ["shop.work", "shop.idle"]
    assert [row.split()[0] for row in page.follow("Name").rows()] == ["shop.idle", "shop.work"]
    assert re.search(r"of \d+ \d+ 0 [1-9]", *page.open("/workers").rows())  # Held, handled, failed.


@on_sqlite
def test_the_latest_failure_is_known_without_workers(site):
    site.work.enqueue(1, script=["reject:no such card"])
    site.burst()
    page = Visitor(site).open("/workers").wait_for("No worker is running")
    assert page.open("/dead").wait_for("Reject").rows() == ["shop.work Reject: no such card 1"]


@pytest.mark.on("redis")
def test_an_outage_of_only_the_store_is_named(site, rig, tmp_path):
    site.store, site.rig = rig.url, SimpleNamespace(url=f"sqlite:///{tmp_path}/broker.db")
    site.deploy(keep_result=True)
    site.work.enqueue(42)
    page = Visitor(site).open("/workers")
    with rig.crashed():
        page.wait_for("The store cannot be read")
        assert "The workers are unknown" in page.text
        assert "Start one" not in page.text
        assert len(page.open("/queues/shop.work").rows()) == 1
        page.open("/search", q="n=42").wait_for("Exact matches 1")
        assert "Tasks of shop" in page.open("/map").text
    page.open("/workers").wait_for("No worker is running")


@on_sqlite
def test_a_trace_shows_what_became_of_a_message_since(site):
    site.deploy(once="n", groups={"audit": {}})
    published = site.app.publish(Changed(1))
    redriven = site.work.enqueue(4711, script=["reject:closed"])
    site.burst()
    site.deploy(once="n", groups={"audit": {}, "later": {}})
    site.burst()
    site.app.publish(Changed(2))  # The later subscriber now has a backlog.
    page = Visitor(site).open("/trace", q=published.tid).wait_for("shop.audit done")
    assert "shop.later" not in page.text

    page.open("/search", q="4711").wait_for(f"History {redriven.tid}")  # It is the `once` value.
    admin = Admin(site.app)
    admin.redrive("shop.work")
    page.open("/trace", q=redriven.tid).wait_for("shop.work waiting")
    site.burst()
    page.wait_for("Attempt 1 after a redrive")
    assert page.follow("dead →").status == 200
    admin.purge_dead("shop.work")
    assert "dead →" not in page.open("/trace", q=redriven.tid).wait_for("shop.work gone").text


@on_sqlite
def test_a_trace_shows_the_size_of_a_batch(site):
    @site.app.on(Changed, group="bulk", batch_size=3, batch_wait="1h", start="earliest")
    def insert(things: list[Changed]) -> None: ...

    receipts = [site.app.publish(Changed(n, str(n))) for n in range(3)]
    page = Visitor(site)
    work_until(site.app, lambda: "shop.bulk done" in page.open("/trace", q=receipts[0].tid).text)
    assert ", in a batch of 3: ok" in page.text


@on_sqlite
def test_schedules_have_their_ticks_and_pages(site):
    site.deploy(cron="0 9 1 1 *", timezone="Europe/Paris", tasks={"often": {"every": "1s"}})
    for n in range(50):
        site.work.schedule(f"customer-{n:02}", every="90d").save(n)
    site.worker()
    site.wait_done([0])
    page = Visitor(site).open("/schedules")
    until(lambda: page.open("/schedules").rows()[0].count("UTC") == 2)
    often, yearly, stored, *_ = page.rows()
    assert often.startswith("shop.often declared in code every 1s")
    assert re.fullmatch(r"shop.work declared .* Europe/Paris in .*-01-01 08:00:00 UTC .", yearly)
    assert stored.startswith("shop.work customer-00 every 90d in ")
    assert [row.split()[1] for row in page.follow("Next").rows()] == ["customer-48", "customer-49"]


@on_sqlite
def test_the_map_shows_just_the_connections_of_what_is_picked(site, rig):
    @event("order.placed")
    @dataclass
    class Placed: ...

    @event("order.paid")
    @dataclass
    class Paid: ...

    web, billing, mail = (App(name, broker=rig.url) for name in ("web", "billing", "mail"))
    for app, kind, group in (billing, Placed, "a"), (mail, Placed, "a"), (mail, Paid, "b"):
        app.on(kind, group=group)(lambda _: None)
    for app in (billing, mail):
        work_until(app, lambda: True)
    for app, message in (web, Placed()), (billing, Paid()):
        app.publish(message)
        io_thread.run(app._registry.producer().history.flush())
    page = Visitor(site).open("/map")
    paid, placed = "order.paid billing mail.b", "order.placed web billing.a mail.a"
    until(lambda: page.open("/map").rows() == [paid, placed])
    assert page.follow("order.placed").rows() == [placed]
    assert page.markup.count("<path ") == 3
    assert page.follow("billing").rows() == [paid, "order.placed web billing.a"]
    assert "Not on the map" in page.open("/map", event="order.lost").text
