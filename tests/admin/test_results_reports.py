"""How results and workflows show in history, metrics, logs, `trace` and `doctor`."""

import html
import logging
import re

import pytest
from msgspec.structs import replace

from postroad import use_tid
from postroad.admin import trace
from postroad.admin.doctor import workflow_rules
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.results.lifecycle import with_workflow
from postroad.core.results.record import SEND_HEADER
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import Totals, read_heartbeats
from tests.admin.shop import Shop
from tests.support import ledger
from tests.support.inline import stats_of
from tests.support.waiting import until
from tests.support.web import start_dashboard

pytestmark = pytest.mark.on("sqlite")


@pytest.fixture
def shop(site):
    return Shop(site)


def outcomes(shop, receipt):
    """The message's state in its trace, and how each of its attempts ended."""
    [flow] = shop.json("trace", receipt.id)
    [delivery] = next(each for each in flow["messages"] if each["id"] == receipt.id)["queues"]
    return delivery["state"], [attempt["outcome"] for attempt in delivery["attempts"]]


def counted_outcomes(shop):
    heartbeats = io_thread.run(read_heartbeats(shop.connections.store))
    totals = Totals.of(queue.totals for each in heartbeats for queue in each.queues.values())
    return {outcome: count for outcome, count in totals.outcomes.items() if count}


def findings(shop):
    done = shop.cli("doctor", "--window=0.1s")
    return done.returncode, done.stdout


def test_cancelled_skipped_and_suspended_show_as_what_they_are(shop, caplog):
    caplog.set_level(logging.DEBUG, "postroad")
    copied = shop.charge.enqueue(1)
    shop.finish(copied)
    [record] = io_thread.run(shop.app._registry.producer().results.read([name_of(copied)]))
    headers = {SEND_HEADER: record.send}
    copy = Envelope(copied.id, "", None, copied.tid, None, record.enqueued_at, b"{}", headers)
    io_thread.run(
        shop.connections.connection.broker.send([Outgoing(shop.charge._handler.spec, copy)])
    )
    waiting, running, workflow = shop.charge.enqueue(2), shop.hold.enqueue(), shop.pay.enqueue([3])
    waiting.cancel()
    until(lambda: shop.cli("trace", waiting.id).returncode == 0)
    assert outcomes(shop, waiting) == ("cancelled", [])
    caplog.clear()

    def is_all_counted():
        if running.status().state == "running":
            running.cancel()
        return counted_outcomes(shop) == {"ok": 2, "cancelled": 2, "skipped": 1, "suspended": 1}

    shop.work_until(is_all_counted)
    assert outcomes(shop, copied) == ("done", ["ok", "skipped"])
    assert outcomes(shop, waiting) == outcomes(shop, running) == ("cancelled", ["cancelled"])
    assert outcomes(shop, workflow) == ("done", ["suspended", "ok"])
    pages = io_thread.run(shop.connections.store.find_history(workflow.id, 100))
    assert "".join(pages).count(f'["s","{workflow.tid}","{workflow.id}"') == 1
    lines = [each for each in caplog.records if hasattr(each, "message_id")]
    assert sorted(re.match(r"\w+", each.getMessage())[0] for each in lines) == [
        *("Cancelled", "Cancelled", "Handled", "Ran", "Ran", "Skipped", "Suspended")
    ]


def name_of(receipt):
    return f"shop.card.charge {receipt.id}"


def test_a_trace_says_what_each_workflow_waits_for(shop, site):
    with use_tid("t"):
        receipts = shop.notify.enqueue(1), shop.approve.enqueue(), shop.remind.enqueue(3_600)
    shop.suspend(*receipts)
    terminal = shop.cli("trace", "t").stdout
    page = html.unescape(start_dashboard(site).get("/trace?q=t").text)
    for text in (terminal, page):
        assert "waits for step 1, shop.letter.send (waiting)" in text
        assert re.search(r"waits for the signal order\.approved, until 20", text)
        assert "sleeps, until 20" in text
    assert terminal.count("workflow shop.order.") == terminal.count("  suspended  sent") == 3
    assert "── step shop.letter.send  waiting" in terminal


def test_a_trace_of_many_steps_shows_those_that_differ(shop):
    shop.declined = {150}
    paid, notified = shop.pay.enqueue(list(range(200))), shop.notify.enqueue(6_000)
    shop.work_until_dead({"shop.card.charge": 1, "shop.order.pay": 1})
    shop.suspend(notified)
    text = shop.cli("trace", paid.id).stdout
    assert "... and 194 more of shop.card.charge, done" in text
    assert "step shop.card.charge  dead" in text
    assert "200 of 200 steps ended" in text
    long = shop.cli("trace", notified.id).stdout
    assert "waits for 6,000 steps: 500 of shop.letter.send (waiting), and 5,500 more" in long
    assert max(text.count("\n"), long.count("\n")) < 25


def test_a_flow_that_is_too_long_still_shows_its_dead_steps(shop, monkeypatch):
    shop.declined = {0}
    receipt = shop.pay.enqueue(list(range(20)))
    shop.work_until_dead({"shop.card.charge": 1, "shop.order.pay": 1})
    monkeypatch.setattr(trace, "_MAX_RECORDS", 1)
    with use_tid(receipt.tid):  # This is now the latest record.
        later = shop.remind.enqueue(1)
    until(lambda: shop.cli("trace", later.id).returncode == 0)
    text = shop.cli("trace", receipt.tid).stdout
    assert "too long to show whole" in text
    assert re.search(r"workflow shop.order.pay  dead.*step shop.card.charge  dead", text, re.S)


def test_a_workflow_is_traced_after_its_history_has_expired(shop, site):
    receipt = shop.approve.enqueue()
    shop.suspend(receipt)
    with ledger.connect(site.rig.url) as db:
        assert db.execute("DELETE FROM postroad_history").rowcount
    assert "waits for the signal order.approved" in shop.cli("trace", receipt.id).stdout


@pytest.mark.on("sqlite", "postgres", "redis")
def test_doctor_reports_only_the_workflow_whose_step_has_no_worker(shop):
    shop.suspend(shop.approve.enqueue(), shop.remind.enqueue(3_600))
    assert findings(shop)[0] == 0
    blocked = shop.notify.enqueue(2)
    shop.suspend(blocked)
    code, text = findings(shop)
    assert (code, text.count("Workflows ")) == (1, 1)
    assert "shop.order.notify: Workflows wait for steps in shop.letter.send, which has no" in text
    assert f"At least 1 workflow, such as {blocked.id}." in text


def test_doctor_reports_a_timer_that_no_worker_fires(shop, monkeypatch):
    monkeypatch.setattr(workflow_rules, "_OVERDUE_AFTER", 0)
    receipt = shop.remind.enqueue(3_600)
    shop.suspend(receipt)

    def end_the_sleep(record, now):
        return with_workflow(record, wait=replace(record.workflow.wait, deadline=now))

    store = shop.app._registry.producer().results.store
    io_thread.run(store.update([(f"shop.order.remind {receipt.id}", end_the_sleep)]))
    until(lambda: f"{receipt.id} has been due for" in findings(shop)[1])
    assert stats_of(shop.app)["shop.order.remind"].ready == 0
