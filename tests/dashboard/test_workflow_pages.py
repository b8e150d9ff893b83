"""The list of open workflows, and the page of one."""

import re

import pytest

from postroad import wait_for
from postroad.admin import workflows
from postroad.runtime import io_thread
from tests.admin.shop import Approved, Shop
from tests.dashboard.visitor import Visitor

on_sqlite = pytest.mark.on("sqlite")


@pytest.fixture
def shop(site):
    return Shop(site)


@pytest.mark.on("sqlite", "postgres", "redis")
def test_open_workflows_are_listed_oldest_first(shop, site):
    shop.declined = {1}
    shop.finish(shop.pay.using(id="ended").enqueue([2]))
    sleeping = shop.remind.using(id="z").enqueue(3_600)
    shop.pay.using(id="y").enqueue([1, 2])
    approving = shop.approve.using(id="x").enqueue()
    shop.work_until_dead({"shop.card.charge": 1, "shop.order.pay": 1})
    shop.suspend(sleeping, approving)
    shop.remind.using(id="a").enqueue(1)
    page = Visitor(site).open("/workflows")
    expected = [
        "shop.order.remind z suspended sleeps, wakes in ",
        "shop.order.pay y dead TaskFailed: ",
        "shop.order.approve x suspended waits for the signal order.approved, times out in 7 d",
        "shop.order.remind a waiting",
    ]
    assert [row[: len(start)] for row, start in zip(page.rows(), expected, strict=True)] == expected
    assert [row.split()[1] for row in page.follow("Suspended 2").rows()] == ["z", "x"]
    assert "Result 20" in page.open("/workflows/shop.order.pay", id="ended").text
    assert page.open("/workflows/shop.order.pay", id="z").status == 404


@on_sqlite
def test_workflows_with_once_are_listed_once_and_a_long_list_says_that_it_is_cut(shop, monkeypatch):
    @shop.app.workflow("order.hold", once="n")
    def hold(n: int) -> None:
        wait_for(Approved)

    receipts = [hold.enqueue(n) for n in range(25)]
    shop.suspend(*receipts)
    found = io_thread.run(workflows.list_open(shop.connections))
    assert ([each.id for each in found.workflows], found.truncated) == (
        [r.id for r in receipts],
        [],
    )
    monkeypatch.setattr(workflows, "MAX_LISTED", 24)
    found = io_thread.run(workflows.list_open(shop.connections))
    assert (len(found.workflows), found.truncated) == (24, ["shop.order.hold"])


@on_sqlite
def test_a_failed_step_is_found_and_its_workflow_is_redriven_once(shop, site):
    shop.declined = {70}
    receipt, dead = shop.pay.enqueue(list(range(80))), {"shop.card.charge": 1, "shop.order.pay": 1}
    shop.work_until_dead(dead)
    page = Visitor(site).open("/workflows").follow("shop.order.pay")
    assert "80 of 80 steps ended" in page.text
    assert page.lanes()[0] == "shop.card.charge 1 dead 79 done 80"
    [_, step] = page.follow("1 dead").lanes()
    assert re.fullmatch(r'71 shop.card.charge dead {"n":70} .* Reject: card 70 is declined', step)

    [form] = page.forms("Redrive")
    assert "Redrove the workflow." in page.submit(form).text
    shop.work_until_dead(dead)
    page.submit(form)  # The second click of a double click is not meant for the second failure.
    assert shop.dead() == dead

    shop.declined = set()
    page.submit(*page.forms("Redrive"))
    assert shop.finish(receipt) == 10 * sum(range(80))
    assert set(shop.charged.values()) == {1}
    stale = page.submit((form[0], {"id": receipt.id}))
    assert "Nothing was changed." in stale.text


@on_sqlite
def test_a_workflow_that_has_compensated_offers_no_redrive(shop, site):
    shop.declined = {1}
    receipt = shop.compensate.enqueue(1)
    shop.work_until_dead({"shop.card.charge": 1, "shop.order.compensate": 1})
    page = Visitor(site).open("/workflows/shop.order.compensate", id=receipt.id)
    assert ("may have compensated" in page.text, page.forms("Redrive")) == (True, [])


@on_sqlite
def test_a_workflow_of_10000_steps_has_a_short_page(shop, site):
    receipt = shop.notify.enqueue(10_000)
    shop.suspend(receipt)
    page = Visitor(site).open("/workflows/shop.order.notify", id=receipt.id)
    assert "waits for 10,000 steps: 10,000 of shop.letter.send (waiting)" in page.text
    assert (len(page.lanes()), len(page.markup) < 60_000) == (51, True)
    last = page.open("/workflows/shop.order.notify", id=receipt.id, page=999).lanes()[-1]
    assert last.startswith('10,000 shop.letter.send waiting {"n":9999}')


@on_sqlite
def test_a_workflow_is_cancelled(shop, site):
    page, receipt = Visitor(site), shop.approve.enqueue()
    shop.suspend(receipt)
    page.submit(*page.open("/workflows/shop.order.approve", id=receipt.id).forms("Cancel"))
    assert ("It has been cancelled" in page.text, page.forms("Cancel")) == (True, [])
    shop.work_until(lambda: receipt.status().state == "cancelled")
