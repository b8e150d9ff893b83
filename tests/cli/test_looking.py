"""`peek`, `status`, `cancel`, `schedules` and `dead --key`."""

import json
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from rich.console import Console

from postroad.admin import Admin
from postroad.cli import dead_letters, output, peek
from tests.admin.shop import Shop
from tests.cli.test_commands import NASTY
from tests.support.cli import call_cli
from tests.support.inline import stats_of, work_until
from tests.support.stored_schedules import set_back

pytestmark = pytest.mark.on("sqlite")


def assert_stays_text(*outputs):
    for done in outputs:
        assert "[red]" in done.stdout, done.stderr
        assert not set(done.stdout) & set("\x1b\x9b\u202e")


def test_peek_lists_what_waits_or_is_delayed(site):
    shop = Shop(site)
    waiting = [shop.echo.enqueue(text) for text in (NASTY, "b")]
    delayed = shop.echo.using(delay="3h").enqueue("c")
    first, second = shop.json("peek", "shop.text.echo")
    assert (first["id"], first["payload"], first["due"]) == (waiting[0].id, {"text": NASTY}, None)
    assert (second["tid"], second["attempt"]) == (waiting[1].tid, 1)
    (later,) = shop.json("peek", "shop.text.echo", "--delayed")
    assert later["id"] == delayed.id
    assert datetime.fromisoformat(later["due"]) > datetime.now(UTC) + timedelta(hours=2)
    table = shop.cli("peek", "shop.text.echo", "--limit", 1)
    assert (waiting[0].id in table.stdout, waiting[1].id in table.stdout) == (True, False)
    assert "Raise --limit" in table.stderr
    assert_stays_text(table, shop.cli("peek", "shop.text.echo", "--json"))
    assert (
        "No waiting messages with the key" in shop.cli("peek", "shop.text.echo", "--key=7").stdout
    )


def test_peek_and_queues_show_priorities_and_tenants(site):
    site.deploy(priority="low", tenant="pad")
    site.work.enqueue(0, pad="[red]acme")
    site.work.using(priority="high").enqueue(1, pad="zeta")
    site.work.enqueue(2, pad="zeta")
    site.json("enqueue", "shop.work", '{"n": 3, "pad": "other"}')
    listed = [
        (m["payload"]["n"], m["priority"], m["tenant"]) for m in site.json("peek", "shop.work")
    ]
    assert listed[0] == (1, "high", "zeta")
    assert sorted(listed[1:]) == [(0, "low", "[red]acme"), (2, "low", "zeta"), (3, "low", "other")]
    assert site.json("queues")[0]["priorities"] == {"high": 1, "normal": 0, "low": 3}
    assert "high 1 ready, low 3 ready" in site.cli("queues").stdout
    assert site.cli("peek", "shop.work").stdout.split()[:3] == ["Id", "Priority", "Tenant"]


def test_a_narrow_terminal_cuts_nothing_off(site, monkeypatch, capsys):
    site.deploy(priority="low", tenant="key")
    receipt = site.work.enqueue(0, "acme", pad="~" * 60)
    monkeypatch.setattr(output, "console", partial(Console, force_terminal=True, width=80))
    monkeypatch.setattr(peek, "console", output.console)
    peek._print_table(Admin(site.app).peek("shop.work"), delayed=False)
    shown = capsys.readouterr().out
    assert (receipt.id in shown, shown.count("~")) == (True, 60)


def test_messages_and_dead_letters_are_selected_by_their_exact_key(site):
    site.deploy(key="key")
    ids = [
        site.work.enqueue(n, key, ["reject:no"]).id for n, key in enumerate(["7", "77", "7", ""])
    ]
    site.burst()
    assert [each["id"] for each in site.json("dead", "list", "shop.work", "--key", "")] == [ids[3]]
    assert site.json("dead", "purge", "shop.work", "--key", "77", "--yes")["count"] == 1
    assert site.json("dead", "redrive", "shop.work", "--key", "7")["count"] == 2
    assert [each["id"] for each in site.json("peek", "shop.work", "--key", "7")] == ids[::2]
    assert [each["id"] for each in site.dead()] == [ids[3]]


@pytest.mark.parametrize("key", [None, "key"])
def test_key_is_suggested_only_where_messages_have_one(site, monkeypatch, key):
    def cli(*args):
        return call_cli(*args, "--broker", site.rig.url)

    site.deploy(key=key)
    for n in range(2):
        site.work.enqueue(n, str(n), ["reject:no"])
    assert ("--key" in cli("peek", "shop.work", "--limit=1").stderr) == bool(key)
    work_until(site.app, lambda: site.stats().dead == 2)
    monkeypatch.setattr(dead_letters, "MAX_ROWS", 1)
    last_line = cli("dead", "list", "shop.work").stdout.splitlines()[-1]
    assert ("1 more" in last_line, "--key" in last_line) == (True, bool(key))
    for command in (["peek"], ["dead", "list"], ["dead", "show", "--json"]):
        assert ("has no key" in cli(*command, "shop.work", "--key=7").stderr) == (not key)


@pytest.mark.on("sqlite", "redis", "rabbitmq")
def test_an_exported_letter_keeps_its_headers_and_priority(site):
    site.deploy(priority="low", headers={"locale": "fr"})
    site.work.using(priority="high").enqueue(1, script=["reject:no"])
    work_until(site.app, site.dead)
    (letter,) = site.dead()
    assert (letter["priority"], letter["headers"]) == ("high", {"locale": "fr"})

    def enqueue(record):
        return call_cli("enqueue", "shop.work", json.dumps(record), "--broker", site.rig.url)

    for wrong in ({"priority": "urgent"}, {"headers": []}, {"headers": {"locale": 7}}):
        refused = enqueue(letter | wrong)
        assert (refused.returncode, next(iter(wrong)) in refused.stderr) == (2, True)
    older = {name: value for name, value in letter.items() if name not in ("priority", "headers")}
    assert enqueue(letter | {"id": "whole"}).returncode == 0
    assert enqueue(older | {"id": "older"}).returncode == 0
    work_until(site.app, lambda: len(site.dead()) == 3)
    found = {each["id"]: (each["priority"], each["headers"]) for each in site.dead()}
    assert (found["whole"], found["older"]) == (("high", {"locale": "fr"}), ("low", {}))


def test_status_and_cancel_need_no_code(site, tmp_path):
    shop = Shop(site, blobs=str(tmp_path / "blobs"))
    texts = NASTY, "x" * 2**20
    small, large = map(shop.echo.enqueue, texts)
    dropped = shop.echo.enqueue("never")
    assert shop.json("status", "shop.text.echo", small.id)["state"] == "waiting"
    assert "is cancelled" in shop.cli("cancel", "shop.text.echo", dropped.id).stdout
    for receipt, text in zip((small, large), texts, strict=True):
        shop.finish(receipt)
        assert shop.json("status", "shop.text.echo", receipt.id)["result"] == text
    assert_stays_text(shop.cli("status", "shop.text.echo", small.id))
    assert "stays done" in shop.cli("cancel", "shop.text.echo", small.id).stdout
    assert (small.status().state, dropped.status().state) == ("done", "cancelled")
    for command in ("status", "cancel"):
        done = shop.cli(command, "shop.text.echo", "nope", "--json")
        assert (done.returncode, json.loads(done.stdout)["state"]) == (1, "unknown")
        assert "keep_result=" in done.stderr


def test_cancelling_a_workflow_cancels_its_steps_but_only_in_the_named_queue(site):
    shop = Shop(site)
    flow = shop.notify.enqueue(2)
    shop.suspend(flow)
    step = shop.json("peek", "shop.letter.send")[0]["id"]
    assert shop.cli("cancel", "shop.order.notify", step).returncode == 1
    assert shop.json("status", "shop.letter.send", step)["state"] == "waiting"
    assert "0 of 2" in shop.cli("status", "shop.order.notify", flow.id).stdout
    assert "Asked" in shop.cli("cancel", "shop.order.notify", flow.id).stdout
    shop.work_until(lambda: flow.status().state == "cancelled")
    assert shop.json("status", "shop.letter.send", step)["state"] == "cancelled"


def test_stored_schedules_are_listed_before_any_worker_has_run(site):
    shop = Shop(site)
    stats_of(shop.app)  # This creates the file.
    assert shop.json("schedules") == []
    assert "No schedules" in shop.cli("schedules").stdout
    shop.echo.schedule("[red]acme", every="1h").save("a")
    shop.charge.schedule("b", cron="0 9 * * *", timezone="Europe/Paris").save(1)
    set_back(shop.echo, 4 * 3_600)
    fields = "queue", "name", "cron", "timezone", "every", "last_tick"
    assert [tuple(map(each.get, fields)) for each in shop.json("schedules")] == [
        ("shop.card.charge", "b", "0 9 * * *", "Europe/Paris", None, None),
        ("shop.text.echo", "[red]acme", None, None, 3_600, None),
    ]
    table = shop.cli("schedules")
    assert_stays_text(table)
    assert ["3 h overdue" in line for line in table.stdout.splitlines()[2:]] == [False, True]
    assert shop.cli("cancel", "schedule", "shop.card.charge b").returncode == 2


def test_status_shows_no_progress_for_a_workflow_without_steps(site):
    shop = Shop(site)
    flow = shop.approve.enqueue()
    shop.suspend(flow)
    shown = shop.cli("status", "shop.order.approve", flow.id).stdout
    assert ("waiting" in shown, "Progress" in shown) == (True, False)
