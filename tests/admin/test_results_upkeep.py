"""Redriving, purging and removing messages that have results, and the blobs of those results."""

import json
import time

import pytest

from postroad import Reject, TaskFailed, current
from postroad.admin import dead_letters
from postroad.admin.dead_letters import Selection
from postroad.admin.queues import no_progress, purge_queue
from postroad.core.errors import InvalidPayload, Unavailable
from postroad.runtime import io_thread
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from tests.admin.shop import Approved, Shop
from tests.support.inline import ready
from tests.support.waiting import until
from tests.support.web import start_dashboard

on_sqlite = pytest.mark.on("sqlite")
CHARGE, PAY = "shop.card.charge", "shop.order.pay"
LARGE = "x" * 300_000


@pytest.fixture
def shop(site):
    return Shop(site)


def states(*receipts):
    return [receipt.status().state for receipt in receipts]


def edit(shop, task, payload):
    spec, body = task._handler.spec, json.dumps(payload).encode()
    return io_thread.run(dead_letters.redrive_edited(shop.connections, spec, Selection(), body))


def enqueue_export(shop, queue, letters, **options):
    return shop.cli("enqueue", queue, "--file=-", stdin=json.dumps(letters).encode(), **options)


def test_a_redriven_letter_waits_and_a_purged_one_is_cancelled(shop):
    shop.declined = {1, 2, 3}
    redriven, purged = shop.charge.enqueue(1), shop.charge.enqueue(2)
    # The command line, like any other producer, sets no header.
    foreign = shop.charge.receipt(shop.json("enqueue", CHARGE, '{"n": 3}')[0]["id"])
    shop.work_until_dead({CHARGE: 3})
    shop.declined = set()
    assert shop.json("dead", "redrive", CHARGE, redriven.id, foreign.id)["count"] == 2
    assert shop.json("dead", "purge", CHARGE, "--all", "--yes")["count"] == 1
    assert states(redriven, foreign, purged) == ["waiting", "waiting", "cancelled"]
    shop.work_until(lambda: states(redriven, foreign) == ["done", "done"])
    assert (redriven.result(), foreign.result()) == (10, 30)


@on_sqlite
def test_a_letter_without_a_result_gets_no_record(site):
    receipt = site.work.enqueue(1, script=["reject:no"])
    site.burst()
    site.json("dead", "redrive", "shop.work", receipt.id)
    records = site.app._registry.connections().store.records
    assert io_thread.run(records.names("shop.work", "", 10)) == []


@on_sqlite
def test_a_letter_whose_id_was_used_again_waits_too(shop):
    shop.declined = {1}
    receipt = shop.charge.using(id="same").enqueue(1)
    shop.work_until_dead({CHARGE: 1})
    assert shop.finish(shop.charge.using(id="same").enqueue(2)) == 20
    shop.declined = set()
    shop.json("dead", "redrive", CHARGE, "--all")
    assert shop.finish(receipt) == 10


@on_sqlite
def test_the_record_changes_first_and_the_command_can_be_repeated(shop, monkeypatch):
    async def fail(*_):
        raise Unavailable("gone")

    shop.declined = {1}
    receipt, spec = shop.charge.enqueue(1), shop.charge._handler.spec
    shop.work_until_dead({CHARGE: 1})
    monkeypatch.setattr(shop.connections.connection.broker.inspector, "redrive", fail)
    with pytest.raises(Unavailable):
        io_thread.run(dead_letters.redrive(shop.connections, spec, Selection(), no_progress))
    assert (states(receipt), shop.dead()) == (["waiting"], {CHARGE: 1})
    shop.declined = set()
    shop.json("dead", "redrive", CHARGE, "--all")
    assert shop.finish(receipt) == 10


@pytest.mark.on("sqlite", "rabbitmq")
def test_a_redriven_workflow_reruns_its_failed_steps_and_their_letters_go(shop):
    shop.declined = {2, 3, 9}
    receipt, nested = shop.pay.enqueue([1, 2]), shop.place.enqueue(3)
    unrelated = shop.charge.enqueue(9)
    shop.work_until_dead({CHARGE: 3, PAY: 2, "shop.order.place": 1})
    shop.declined = set()
    shop.json("dead", "redrive", PAY, receipt.id)
    shop.json("dead", "redrive", "shop.order.place", "--all")
    assert [letter["id"] for letter in shop.json("dead", "list", CHARGE)] == [unrelated.id]
    until(lambda: shop.dead() == {CHARGE: 1})
    shop.work_until(lambda: states(receipt, nested) == ["done", "done"])
    assert (receipt.result(), nested.result(), shop.charged) == (30, 30, {1: 1, 2: 1, 3: 1})


@on_sqlite
def test_a_workflow_that_compensated_is_refused_and_the_others_are_redriven(shop, site):
    queue = "shop.order.compensate"
    shop.declined = {1}
    compensated = shop.compensate.enqueue(1)
    invalid = shop.compensate.receipt(shop.json("enqueue", queue, "{}")[0]["id"])
    shop.work_until_dead({CHARGE: 1, queue: 2})
    done = shop.cli("dead", "redrive", queue, "--all")
    assert (done.returncode, done.stdout) == (1, f"Redrove 1 dead letter to {queue}.\n")
    assert f"{compensated.id} was not redriven: this workflow went on" in done.stderr
    assert states(compensated, invalid) == ["dead", "waiting"]

    client = start_dashboard(site)
    client.get("/dead")
    assert client.post(f"/dead/{queue}/redrive", {"id": compensated.id}).status == 303
    assert "may have compensated" in client.get(f"/dead/{queue}").text
    assert shop.dead() == {CHARGE: 1, queue: 1}
    client.post(f"/dead/{queue}/delete", {"id": compensated.id})
    assert states(compensated) == ["cancelled"]


@on_sqlite
def test_an_edited_letter_is_the_same_send_and_once_follows_its_new_payload(shop):
    shop.declined = {1}
    receipt = shop.store.enqueue(1)
    shop.work_until_dead({"shop.card.store": 1})
    shop.declined = set()
    assert (edit(shop, shop.store, {"n": 2}), states(receipt)) == (1, ["waiting"])
    assert shop.finish(receipt) == 20
    assert shop.finish(shop.store.enqueue(1)) == 10


@on_sqlite
def test_an_edited_letter_goes_to_the_tenant_of_its_new_payload(shop):
    tenants = []

    @shop.app.task(tenant="customer")
    def deliver(customer: str):
        tenants.append(deliver._handler.tenant_of(current()._delivery.envelope))
        if customer == "typo":
            raise Reject("no such customer")

    deliver.enqueue("typo")
    shop.work_until(shop.dead)
    assert edit(shop, deliver, {"customer": "acme"}) == 1
    shop.work_until(lambda: len(tenants) == 2)
    assert tenants == ["typo", "acme"]


@on_sqlite
def test_a_workflow_can_be_edited_only_until_it_has_begun(shop):
    shop.declined = {1}
    receipt = shop.pay.enqueue([])
    shop.work_until_dead({PAY: 1})
    edit(shop, shop.pay, {"numbers": [1]})
    shop.work_until_dead({PAY: 1, CHARGE: 1})
    assert "card 1 is declined" in receipt.status().error  # It was woken with the new payload.
    with pytest.raises(InvalidPayload, match="has begun"):
        edit(shop, shop.pay, {"numbers": [2]})
    done = enqueue_export(shop, PAY, shop.json("dead", "list", PAY))
    assert (done.returncode, "has begun" in done.stderr) == (2, True)
    assert (states(receipt), shop.dead(), ready(shop.app)[PAY]) == (
        ["dead"],
        {PAY: 1, CHARGE: 1},
        0,
    )


@on_sqlite
def test_an_exported_letter_replaces_its_own_whether_that_is_purged_before_or_after(shop):
    shop.declined = {1, 2}
    early, late = shop.charge.enqueue(1), shop.charge.enqueue(2)
    shop.work_until_dead({CHARGE: 2})
    letters = [each | {"payload": {"n": 7}} for each in shop.json("dead", "list", CHARGE)]
    shop.json("dead", "purge", CHARGE, early.id, "--yes")
    assert enqueue_export(shop, CHARGE, letters).returncode == 0
    shop.json("dead", "purge", CHARGE, late.id, "--yes")
    assert states(early, late) == ["waiting", "waiting"]
    assert (shop.finish(early), shop.finish(late)) == (70, 70)


@on_sqlite
def test_an_exported_step_runs_for_its_workflow_but_only_once(shop):
    shop.declined = {1}
    receipt = shop.pay.enqueue([1])
    shop.work_until_dead({CHARGE: 1, PAY: 1})
    letters = [each | {"payload": {"n": 7}} for each in shop.json("dead", "list", CHARGE)]
    assert enqueue_export(shop, CHARGE, letters).returncode == 0
    assert shop.finish(shop.charge.receipt(letters[0]["id"])) == 70
    assert "is a workflow's step" in enqueue_export(shop, CHARGE, letters).stderr
    shop.json("dead", "redrive", PAY, "--all")
    assert shop.finish(receipt) == 70


@pytest.mark.on("rabbitmq")
def test_without_the_store_nothing_is_done_to_letters_that_have_results(shop):
    shop.declined = {1}
    receipt = shop.charge.enqueue(1)
    shop.work_until_dead({CHARGE: 1})
    no_store = {"POSTROAD_STORE": ""}
    for done in (
        shop.cli("dead", "redrive", CHARGE, "--all", env=no_store),
        shop.cli("dead", "purge", CHARGE, "--all", "--yes", env=no_store),
        shop.cli("remove", CHARGE, "--yes", env=no_store),
        enqueue_export(shop, CHARGE, shop.json("dead", "list", CHARGE), env=no_store),
    ):
        assert (done.returncode, "--store" in done.stderr) == (2, True)
    until(lambda: shop.dead() == {CHARGE: 1})
    assert (states(receipt), ready(shop.app)[CHARGE]) == (["dead"], 0)


@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_purge_cancels_what_waits_and_lets_the_records_expire(shop):
    with shop.app.batch():
        receipts = [shop.charge.enqueue(n) for n in range(1_100)]
    receipts.append(shop.charge.using(delay="1h").enqueue(0))
    assert shop.json("purge", CHARGE, "--yes")["count"] == 1_101
    assert set(states(*receipts[::50])) == {"cancelled"}
    assert io_thread.run(shop.connections.store.records.names(CHARGE, "", 10)) == []


@on_sqlite
def test_a_send_that_races_a_purge_is_cancelled_too(shop, monkeypatch):
    inspector, raced = shop.connections.connection.broker.inspector, []
    purge = inspector.purge

    async def send_and_purge(queue):
        raced.append(await shop.charge.aenqueue(2))
        async for count in purge(queue):
            yield count

    shop.charge.enqueue(1)
    monkeypatch.setattr(inspector, "purge", send_and_purge)
    assert io_thread.run(purge_queue(shop.connections, shop.charge._handler.spec, no_progress)) == 2
    assert states(*raced) == ["cancelled"]


@on_sqlite
def test_purging_steps_wakes_their_workflow_and_spares_those_that_are_suspended(shop):
    receipt = shop.notify.enqueue(2)
    shop.suspend(receipt)
    shop.json("purge", "shop.order.notify", "--yes")
    assert states(receipt) == ["waiting"]
    shop.json("purge", "shop.letter.send", "--yes")
    assert ready(shop.app)["shop.order.notify"] == 1  # The command itself has sent this.
    with pytest.raises(TaskFailed, match=r"shop\.letter\.send was cancelled"):
        shop.finish(receipt)


@on_sqlite
def test_removing_a_queue_cancels_its_workflows_and_their_steps(shop):
    receipt = shop.notify.enqueue(1)
    shop.suspend(receipt)
    shop.json("remove", "shop.order.notify", "--yes")
    [flow] = shop.json("trace", receipt.id)
    assert [each["queues"][0]["state"] for each in flow["messages"]] == ["cancelled"] * 2
    assert "shop.order.notify" not in ready(shop.app)


@on_sqlite
def test_a_blob_lasts_as_long_as_its_record_needs_it(site, tmp_path):
    shop = Shop(site, blobs=str(tmp_path / "blobs"))
    blobs = shop.connections.blobs

    def owners_after(days):
        cleaner = BlobCleaner(shop.connections, blobs, ["shop"])
        io_thread.run(cleaner.sweep(time.time() + days * 86_400))
        return sorted(path.read_text() for path in tmp_path.glob("blobs/*/record/*/*/record"))

    shop.declined = {1}
    echo, waiting = shop.echo.enqueue(LARGE), shop.approve.enqueue(LARGE)
    dead = shop.pay.enqueue([1], LARGE)
    shop.work_until_dead({CHARGE: 1, PAY: 1})
    shop.finish(echo)
    shop.suspend(waiting)
    blobs.store_for_record("shop", "rolled back", b"1")
    blobs.store_for_record("mail", "another app's", b"1")
    kept = ["another app's", f"shop.text.echo {echo.id}"]
    workflows = [f"shop.order.approve {waiting.id}", f"{PAY} {dead.id}"]
    assert owners_after(0.9) == sorted([*kept, *workflows, "rolled back"])
    assert owners_after(30) == sorted([*kept, *workflows])

    letters = shop.json("dead", "list", PAY)
    shop.json("dead", "purge", PAY, "--all", "--yes")
    assert "is a blob" in enqueue_export(shop, PAY, letters).stderr
    waiting.signal(Approved("ann"))
    assert shop.finish(waiting) == len(LARGE)
    assert {path.name for path in tmp_path.glob("blobs/*/record/*/*/*")} == {"body", "record"}
    assert owners_after(30) == kept
    assert echo.result() == LARGE
