import json
import re

import pytest

from postroad import App, use_tid
from postroad.admin.trace import find_flows
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import start_dashboard

on_sqlite = pytest.mark.on("sqlite")
on_stores = pytest.mark.on("sqlite", "postgres", "redis")


def flows(app, label):
    return io_thread.run(find_flows(app._registry.connections(), label))


def states(app, label):
    return [
        (depth, handling.queue, handling.state) if handling else (depth, message.name, "event")
        for flow in flows(app, label)
        for message, handling, depth in flow.outline()
    ]


def test_a_flow_is_a_tree_of_attempts_and_of_what_still_waits(site):
    site.use_store()
    site.deploy(groups={"absent": {}, "audit": {}})
    site.app.publish(Changed(0, "other"))
    site.worker("--only=shop.work", "--only=shop.audit")
    with use_tid("order-42"):
        receipt = site.work.enqueue(1, script=["fail:1", "publish:enqueue reject:closed"])
    expected = [
        (0, "shop.work", "done"),
        (1, "thing.changed", "event"),
        (2, "shop.absent", "waiting"),
        (2, "shop.audit", "dead"),
        (3, "shop.work", "done"),
    ]
    until(lambda: states(site.app, "order-42") == expected)
    [flow] = site.json("trace", receipt.id)
    attempts = flow["messages"][0]["queues"][0]["attempts"]
    assert flow["tid"] == "order-42"
    assert [(each["attempt"], each["outcome"], each["error"]) for each in attempts] == [
        (1, "retried", "ValueError: attempt 1 of 1 fails"),
        (2, "ok", None),
    ]


@on_sqlite
def test_running_retrying_and_delayed(site):
    site.worker()
    with use_tid("t"):
        site.work.enqueue(1, script=["wait:never"])
        site.work.enqueue(2, script=["retry:600"])
        site.work.using(delay="1h").enqueue(3)
    wanted = ["running", "retrying", "delayed"]
    until(lambda: [state for *_, state in states(site.app, "t")] == wanted)
    page = start_dashboard(site).get("/trace?q=t")
    assert re.findall(r'<span class="tag \w+">(\w+)', page.text) == wanted


@on_sqlite
def test_the_tree_in_a_terminal_is_found_by_key_and_holds_only_text(site):
    site.deploy(key="key")
    site.work.enqueue(1, "[red]42", script=["reject:\x1b[2J[bold]gone"])
    site.burst()
    until(lambda: flows(site.app, "[red]42"))
    shown = site.cli("trace", "[red]42", env={"COLUMNS": "200"}).stdout
    assert re.search(r"task shop.work +dead +key \[red\]42", shown)
    assert r"\x1b[2J[bold]gone" in shown
    missing = site.cli("trace", "nothing")
    assert (missing.returncode, "history has no TID" in missing.stderr) == (1, True)


@on_sqlite
def test_a_script_that_exits_at_once_still_leaves_its_history(site):
    code = "print(scenario.work.enqueue(1).tid, scenario.work.enqueue(2).tid)"
    script = site.script(code, waits_for_history=True)
    assert script.wait() == 0
    assert [len(flows(site.app, tid)) for tid in script.log.split()] == [1, 1]


@on_stores
def test_history_expires(rig):
    brief, lasting = App("a", broker=rig.url, history="1s"), App("b", broker=rig.url)
    tids = [app.task("job")(lambda: None).enqueue().tid for app in (lasting, brief)]
    until(lambda: flows(lasting, tids[0]))
    io_thread.run(brief._registry.producer().history.flush())
    until(lambda: not flows(lasting, tids[1]))
    io_thread.run(brief._registry.connection().broker.prune())
    assert flows(lasting, tids[0])


@on_sqlite
def test_history_can_be_switched_off(rig):
    app = App("a", broker=rig.url, history=False)
    app.task("job")(lambda: None).enqueue()
    assert app._registry.producer().history is None
    assert rig.query("SELECT count(*) FROM postroad_history") == [(0,)]


@pytest.mark.on("rabbitmq")
def test_history_without_a_store_is_refused(rig, site):
    with pytest.raises(ConfigError, match="POSTROAD_STORE"):
        App("a", broker=rig.url, history="1h").task("job")(lambda: None).enqueue()
    assert "POSTROAD_STORE" in site.cli("trace", "t").stderr


@on_sqlite
def test_history_that_cannot_be_written_holds_up_no_handler(site, rig):
    worker = site.worker()
    rig.query(
        "CREATE TRIGGER no BEFORE INSERT ON postroad_history BEGIN SELECT RAISE(FAIL, 'no'); END"
    )
    receipt = site.work.enqueue(1)
    until(lambda: "Writing history" in worker.log)
    site.work.enqueue(2)
    site.wait_done([1, 2])
    rig.query("DROP TRIGGER no")
    until(lambda: states(site.app, receipt.tid) == [(0, "shop.work", "done")])


@pytest.mark.on("redis")
def test_history_leaves_redis_its_memory(site, rig):
    store = site.app._registry.connections().store
    rig.ask("CONFIG", "SET", "maxmemory", "100mb")
    try:
        for n in range(15):
            io_thread.run(store.add_history(json.dumps("x" * 2**20), [str(n)], 600))
    finally:
        rig.ask("CONFIG", "SET", "maxmemory", 0)
    kept = [n for n in range(15) if io_thread.run(store.find_history(str(n), 1))]
    assert kept == list(range(6, 15))
