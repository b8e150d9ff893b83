"""`Admin`, the operator's commands from Python."""

from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import pytest

from postroad import Reject
from postroad.admin import Admin, checkup
from tests.admin.shop import Shop
from tests.support.inline import work_until
from tests.support.scenario import Changed
from tests.support.waiting import until


@pytest.fixture
def dead_orders(app):
    """An app with four dead letters. Their keys have two fields, and one of those is a UUID."""
    shop = uuid4()

    @app.task("ship", key=("shop_id", "order"))
    def ship(shop_id: type(shop), order: int, why: str) -> None:
        raise Reject(why)

    orders = [(7, "No address"), (8, "no address"), (7, "no stock"), (9, "no stock")]
    ids = [ship.enqueue(shop, *each).id for each in orders]
    admin = Admin(app)
    work_until(app, lambda: admin.queues()[0].dead == 4)
    return admin, shop, ids


def test_dead_letters_are_selected_as_on_the_command_line(dead_orders):
    admin, shop, ids = dead_orders

    def selected(**selectors):
        return sorted(ids.index(letter.id) for letter in admin.dead("shop.ship", **selectors))

    assert selected() == selected(all=True) == [0, 1, 2, 3]
    assert selected(key=(shop, 7)) == selected(key=f'["{shop}","7"]') == [0, 2]
    assert selected(key=(shop, 7), error="NO ADD") == selected(ids=ids[0]) == [0]
    assert selected(ids=iter([*ids[1:], "gone"]), key=(shop, 7)) == [2]
    (letter,) = admin.dead("shop.ship", ids=[ids[3]])
    assert letter.payload == {"shop_id": str(shop), "order": 9, "why": "no stock"}
    assert (letter.queue, letter.error, letter.attempts) == ("shop.ship", "Reject: no stock", 1)
    assert letter.published_at <= letter.failed_at <= datetime.now(UTC)

    assert admin.redrive("shop.ship", key=(shop, 7)) == 2
    assert [message.id for message in admin.peek("shop.ship")] == [ids[0], ids[2]]
    assert admin.purge_dead("shop.ship", error="stock") == 1
    assert admin.redrive("shop.ship") == 1
    assert [each.id for each in admin.peek("shop.ship", key=(shop, 7), limit=1)] == [ids[0]]
    assert admin.purge("shop.ship") == 3


def test_a_missing_value_never_selects_every_dead_letter(dead_orders):
    admin, _, ids = dead_orders
    assert admin.purge_dead("shop.ship", ids=[]) == admin.purge_dead("shop.ship", key="") == 0
    mistakes = [{"key": None}, {"key": (None, None)}, {"ids": None}, {"error": ""}, {"error": None}]
    for selectors in [*mistakes, {"all": False}, {"all": True, "ids": ids}]:
        with pytest.raises(ValueError, match=r"leave it out|or else all=True"):
            admin.purge_dead("shop.ship", **selectors)
    with pytest.raises(TypeError, match="Did you mean 'ids'"):
        admin.purge_dead("shop.ship", id=ids[0])
    assert admin.purge_dead("shop.ship") == 4


@pytest.mark.on("sqlite")
def test_it_pauses_replays_traces_and_examines_without_the_app(site, monkeypatch):
    monkeypatch.setattr(checkup, "WINDOW", 0.05)
    site.deploy(groups={"a": {}})
    receipt = site.app.publish(Changed(1, "k"))
    admin = Admin(broker=site.rig.url)
    assert ("no-consumers", "shop.a") in [(each.check, each.queue) for each in admin.doctor()]
    admin.pause("shop.a")
    assert [(each.name, each.ready, each.paused) for each in admin.queues()] == [
        ("shop.a", 1, True)
    ]
    admin.resume("shop.a")
    assert not admin.queues()[0].paused
    hour = timedelta(hours=1)
    for since in (hour, "1h", "earliest", datetime.now(UTC) - hour):
        assert admin.replay("shop.a", since=since) == 1
    assert admin.replay("shop.a", since="earliest", until=hour) == 0
    with pytest.raises(ValueError, match="with a time zone"):
        admin.replay("shop.a", since=datetime.fromisoformat("2026-01-01"))
    until(lambda: [flow.tid for flow in admin.trace(receipt.id)] == [receipt.tid])
    assert admin.trace("nothing") == []


def test_it_knows_an_apps_queues_before_the_broker_does(app):
    app.task("report", every="1h")(lambda: None)
    admin = Admin(app)
    assert admin.peek("shop.report") == admin.dead("shop.report") == []
    assert admin.purge("shop.report") == admin.redrive("shop.report") == 0
    admin.pause("shop.report")
    assert [(each.name, each.paused) for each in admin.queues()] == [("shop.report", True)]
    assert [(each.queue, each.every) for each in admin.schedules()] == [("shop.report", 3_600)]
    with pytest.raises(ValueError, match="There is no queue"):
        admin.peek("shop.other")


def test_it_takes_an_app_or_urls(app):
    with pytest.raises(ValueError, match=r"Admin\(broker=") as error:
        Admin("redis://:hush@127.0.0.1:1")
    assert "hush" not in str(error.value)
    with pytest.raises(ValueError, match="Give the app, or the URLs"):
        Admin(app, broker="sqlite:///other.db")


@pytest.mark.on("sqlite")
def test_a_refused_redrive_is_raised_and_a_workflow_cannot_use_it(site):
    shop = Shop(site)
    admin = Admin(shop.app)

    @shop.app.workflow("order.look", attempts=1)
    def look() -> None:
        admin.queues()

    shop.declined.add(1)
    receipts = shop.compensate.enqueue(1), look.enqueue()
    shop.work_until(lambda: len(shop.dead()) == 3)
    assert "Admin is not allowed in the workflow" in receipts[1].status().error
    with pytest.raises(ValueError, match=r"Redrove 0 dead letters.*may have compensated"):
        admin.redrive("shop.order.compensate")


def test_reads_refuse_a_mistyped_sqlite_path_and_do_not_create_it(tmp_path):
    admin = Admin(broker=f"sqlite:///{tmp_path}/postraod.db")
    by_name = [partial(read, "shop.work") for read in (admin.peek, admin.dead, admin.trace)]
    for read in (admin.queues, admin.schedules, admin.doctor, *by_name):
        with pytest.raises(ValueError, match=r"postraod\.db does not exist"):
            read()
    assert not list(tmp_path.glob("postraod*"))
