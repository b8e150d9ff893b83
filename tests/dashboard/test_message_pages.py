"""A queue's list of messages, its tenants, and the search box."""

import re

import pytest

from postroad import use_tid
from postroad.admin import global_search
from postroad.admin.dead_letters import lock_letters
from postroad.runtime import io_thread
from tests.admin.shop import Shop
from tests.dashboard.visitor import Visitor
from tests.support import ledger
from tests.support.waiting import until

on_sqlite = pytest.mark.on("sqlite")
QUEUE = "/queues/shop.work"


def numbers(rows):
    return [int(re.search(r'"n":(\d+)', row)[1]) for row in rows]


@on_sqlite
def test_messages_are_listed_in_pages_and_searched(site):
    with site.app.batch():
        for n in range(400, 280, -1):
            site.work.enqueue(n, pad="Acme" if n % 2 else "")
        wanted = site.work.enqueue(30)
    site.work.using(delay="5d").enqueue(7)
    page = Visitor(site).open(QUEUE)
    assert "Waiting 121 Delayed 1 Running 0" in page.text
    assert numbers(page.rows()) == list(range(400, 350, -1))
    assert numbers(page.follow("Next").follow("Next").rows()) == [*range(300, 280, -1), 30]
    assert "Next" not in page.text
    assert page.forms("Cancel") == []  # They keep no result.
    assert numbers(page.follow("Delayed").rows()) == [7]
    assert "in 5 d" in page.text

    for text in (wanted.id, "n=30", '"n": 30', " 30 "):
        assert numbers(page.open(QUEUE, search=text).rows()) == [30], text
    assert numbers(page.follow("Include partial").rows()) == [330, *range(309, 299, -1), 30]
    for text in ("pad=acme", "ACM"):
        second = page.open(QUEUE, search=text).follow("Next")
        assert numbers(second.rows()) == list(range(299, 280, -2)), text
    assert "No waiting messages match" in page.open(QUEUE, search="n=7\0").text

    for name, value in (("page", "0"), ("page", "1e9"), ("state", "done")):
        refused = page.open(QUEUE, **{name: value})
        assert (refused.status, f"{name}='{value}'" in refused.text) == (400, True)


@pytest.mark.on("sqlite", "postgres", "redis")
def test_waiting_and_running_messages_are_cancelled(site):
    site.deploy(keep_result=True)
    running = site.work.enqueue(1, script=["progress:3", "wait:never"])
    finishing = site.work.enqueue(2, script=["wait:go"])
    delayed = site.work.using(delay="1h").enqueue(3)
    site.worker()
    site.wait_started(2)
    page = Visitor(site).open(QUEUE, state="running").wait_for("3 of 10 · working")
    forms = {form[1]["id"]: form for form in page.forms("Cancel")}

    assert f"Asked {running.id} to stop." in page.submit(forms[running.id]).text
    until(lambda: running.status().state == "cancelled")
    site.open("go")
    finishing.result()
    assert "too late" in page.submit(forms[finishing.id]).text
    assert finishing.status().state == "done"

    [form] = page.follow("Delayed").forms("Cancel")
    assert f"Cancelled {delayed.id}." in page.submit(form).text
    assert delayed.status().state == "cancelled"
    assert (page.rows()[0].endswith("cancelled"), page.forms("Cancel")) == (True, [])
    assert "no result is kept" in page.submit((form[0], {"id": "other"})).text


@on_sqlite
def test_the_deepest_tenants_come_first_and_lead_to_their_messages(site):
    site.deploy(tenant="pad", tasks={"urgent": {"priority": "normal"}})
    for n, tenant in enumerate(["acme", "globex", "globex", "initech", "globex", "acme"]):
        site.work.enqueue(n, pad=tenant)
    site.tasks["urgent"].using(priority="high").enqueue(9)
    page = Visitor(site).open(QUEUE)
    assert page.lanes() == ["globex 3", "acme 2", "initech 1"]
    assert sorted(numbers(page.follow("acme").rows())) == [0, 5]
    assert "high priority" in page.open("/queues/shop.urgent").text


def test_one_search_finds_an_order_wherever_it_is_on_every_backend(site, rig):
    site.use_store()
    site.deploy(tasks={"absent": {}, "keyed": {"key": "key"}})
    absent = site.tasks["absent"]
    site.work.enqueue(42, script=["reject:no such card"])
    site.tasks["keyed"].enqueue(1, "42")
    site.work.enqueue(142, script=["reject:no such card"])
    with use_tid("Flow-7"):
        waiting = absent.enqueue(42)
    site.worker("--except=shop.absent")
    site.wait_done([1])
    until(lambda: site.stats().dead == 2)
    page = Visitor(site)

    def places(text):
        return sorted(row.split()[:2] for row in page.search(text).rows("exact-matches"))

    expected = [["shop.absent", "waiting"]] * rig.features.peek + [["shop.work", "dead"]]
    for text in ("n=42", '"n": 42', "42"):
        assert places(text) == expected, text
    assert page.text.index("Exact matches") < page.text.index("Partial matches")
    assert numbers(page.rows("partial-matches")) == [142]
    page.wait_for("task shop.keyed done")

    if rig.features.peek:
        assert places("flow-7") == places(waiting.id) == expected[:1]
        assert numbers(page.follow(waiting.id).rows()) == [42]
    else:
        assert "cannot list waiting messages" in page.text
        assert "cannot be listed" in page.open("/queues/shop.absent").text
    # RabbitMQ counts the letters that a search has read only once it has taken them back.
    until(lambda: (site.stats().dead, site.stats("shop.absent").ready) == (2, 1))


@on_sqlite
def test_a_search_finds_suspended_workflows_and_results_that_outlive_history(site):
    shop = Shop(site)
    suspended, ended = shop.approve.enqueue("order 42"), shop.charge.enqueue(7)
    shop.suspend(suspended)
    shop.finish(ended)
    io_thread.run(shop.app._registry.producer().history.flush())
    with ledger.connect(site.rig.url) as db:
        db.execute("DELETE FROM postroad_history")
    page = Visitor(site).search("note=order 42")
    assert "waits for the signal" in page.follow(suspended.id).text
    kept = page.search(ended.id).text
    assert re.search(r"Kept result in shop.card.charge done Ended .* UTC 70", kept)
    assert "Nothing found" in page.open("/search", q="\0'\"%").text


@on_sqlite
def test_a_search_names_only_the_places_that_have_more_matches(site):
    site.deploy(tasks={"other": {}})
    with site.app.batch():
        for n in range(51):
            site.work.enqueue(n, pad="acme")
        site.tasks["other"].enqueue(1)
    page = Visitor(site).open("/search", q="acme")
    page.wait_for("to their end: shop.work (waiting) Exact matches the first 50")
    assert len(page.rows()) == 50
    assert len(page.follow("shop.work (waiting)").follow("Next").rows()) == 1


@pytest.mark.on("rabbitmq")
def test_a_search_hides_no_letter_from_a_redrive(site, monkeypatch):
    site.work.enqueue(42, script=["reject:no such card"])
    site.burst()
    until(lambda: site.stats().dead)
    connections = site.app._registry.connections()

    async def search_during_a_redrive():
        async with lock_letters(connections, site.work._handler.spec):
            return await global_search.search_everywhere(connections, "42")

    monkeypatch.setattr(global_search, "_TIMEOUT", 1.0)
    found = io_thread.run(search_during_a_redrive())
    assert (found.exact, [place.state for place in found.unfinished]) == ([], ["dead"])


@on_sqlite
def test_the_search_says_that_a_message_is_cancelled(site):
    site.deploy(keep_result=True)
    site.work.using(id="kept").enqueue(42)
    site.work.using(id="dropped", delay="1h").enqueue(42).cancel()
    site.work.using(id="similar").enqueue(142).cancel()
    rows = Visitor(site).search("42").rows()
    states = {row.split()[2]: row.split()[1] for row in rows}
    assert states == {"kept": "waiting", "dropped": "cancelled", "similar": "cancelled"}
