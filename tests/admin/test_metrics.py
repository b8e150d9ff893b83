import json
import os
import re
import signal
import subprocess
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from postroad import use_tid
from tests.support import ledger
from tests.support.ports import free_port
from tests.support.processes import ROOT, is_alive
from tests.support.programs import installed
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import Client

on_sqlite = pytest.mark.on("sqlite")
RULES = ROOT / "docs/alerts.yml"


def watched_worker(site, *flags, **config):
    port = free_port()
    return site.worker(f"--metrics={port}", *flags, **config), Client(port)


def metric(client, name, **labels):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name == f"postroad_{name}" and labels.items() <= sample.labels.items():
                return sample.value
    return None


def test_outcomes_depths_and_times(site):
    _, client = watched_worker(site)
    site.work.enqueue(1, script=["sleep:0.06"])
    site.work.enqueue(2, script=["fail:1"])
    site.work.enqueue(3, script=["reject:no"])
    for outcome, count in {"ok": 2, "retried": 1, "dead": 1}.items():
        until(lambda o=outcome, n=count: metric(client, "messages_total", outcome=o) == n)
    until(lambda: metric(client, "dead_messages", queue="shop.work") == 1)
    until(lambda: metric(client, "lag_messages") == 0)
    for name in ("handler", "worker_wait", "time_to_ack"):
        assert metric(client, f"{name}_seconds_count") == 4
    assert metric(client, "broker_wait_seconds_count") == 3
    assert metric(client, "handler_seconds_bucket", le="0.05") <= 3
    assert client.get("/healthz").status == 200


@on_sqlite
def test_counts_are_summed_over_processes_and_outlive_them(site, rig):
    worker, client = watched_worker(site, "--processes=2", once="n", concurrency=1, lease="1h")
    until(lambda: len(worker.consumers) == 2)
    for n in (1, 2):
        site.work.enqueue(n, script=["wait:both"])
        site.wait_started(n)
    site.open("both")
    site.work.enqueue(1)
    until(lambda: metric(client, "messages_total", outcome="ok") == 2)
    until(lambda: metric(client, "messages_total", outcome="duplicate") == 1)
    site.work.enqueue(3, script=["die_first"])
    [run] = site.wait_started(n=3)
    until(lambda: not is_alive(run.pid))
    # The dead process's lock and lease end here.
    rig.query("DELETE FROM postroad_locks WHERE name LIKE '%shop.work%'")
    rig.query("UPDATE postroad_messages SET due = 1")
    until(lambda: metric(client, "messages_total", outcome="ok") == 3)
    assert metric(client, "messages_total", outcome="redelivered") == 1


@on_sqlite
def test_what_waits_behind_a_breaker(site):
    site.work.using(delay="1h").enqueue(1)
    _, client = watched_worker(site, breaker=[1, 600])
    site.work.enqueue(2, script=["fail:1"])
    until(lambda: metric(client, "breaker_processes", state="open") == 1)
    until(lambda: metric(client, "ready_messages") == metric(client, "delayed_messages") == 1)
    assert metric(client, "oldest_age_seconds") > 0
    assert client.get("/healthz").status == 200  # A restart would not help.


@on_sqlite
def test_a_tenant_at_its_limit_shows_as_that_and_not_as_a_failure(site):
    site.deploy(tenant="pad", tenant_rate="1/h", groups={"g": {"tenant": "key"}})
    with use_tid("flow"), site.app.batch():
        for n in range(30):
            site.work.enqueue(n, pad="[red]acme")
        site.app.publish(Changed(1, "globex"))
    assert "Tenants of shop.work: [red]acme (30 ready)\n" in site.cli("queues").stdout
    worker, client = watched_worker(site)
    until(lambda: metric(client, "limited_tenants", queue="shop.work") == 1)
    until(lambda: site.json("queues")[1]["limited_tenants"] == ["[red]acme"])
    assert re.search(r"acme \(\d+ ready, at its limit\)", site.cli("queues").stdout)

    def traced():
        queues = [each["queues"][0] for each in site.json("trace", "flow")[0]["messages"]]
        return Counter((each["tenant"], each["state"]) for each in queues)

    expected = {("[red]acme", "done"): 1, ("[red]acme", "waiting"): 29, ("globex", "done"): 1}
    until(lambda: traced() == expected)
    assert "shop.work for tenant [red]acme  waiting" in site.cli("trace", "flow").stdout
    for outcome in ("retried", "dead"):
        assert metric(client, "messages_total", queue="shop.work", outcome=outcome) == 0
    # A busy machine may cause a warning that the process stood still.
    assert not re.search("(WARNING|ERROR)(?!.*stood still)", worker.log)


@on_sqlite
def test_the_outbox_backlog(site, rig):
    site.store = f"sqlite:///{site.folder}/store.db"
    site.use_store(transactional=True)
    _, client = watched_worker(site)
    with rig.refusing_writes():
        with ledger.connect(site.store) as db, site.app.transaction(db):
            site.work.enqueue(1)
        until(lambda: metric(client, "outbox_messages") == 1)
    until(lambda: metric(client, "outbox_messages") == 0)


@pytest.mark.on("redis", "postgres")
def test_healthz_fails_while_the_broker_is_away(site, rig):
    _, client = watched_worker(site)
    until(lambda: client.get("/healthz").status == 200)
    with rig.crashed():
        until(lambda: client.get("/healthz").status == 503)
        assert "s3cret" not in client.get("/healthz").text
    until(lambda: client.get("/healthz").status == 200)


@on_sqlite
def test_healthz_fails_for_a_frozen_process(site):
    worker, client = watched_worker(site)
    until(lambda: client.get("/healthz").status == 200)
    os.kill(worker.consumers[0], signal.SIGSTOP)
    until(lambda: "silent" in client.get("/healthz").text)
    assert (client.get("/healthz").status, metric(client, "healthy")) == (503, 0)


@on_sqlite
def test_promtool_accepts_the_metrics_and_the_alert_rules_fire(site, tmp_path):
    def promtool(*args, text=None):
        command = [installed("promtool"), *args]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    site.store = f"sqlite:///{site.folder}/store.db"
    site.use_store()
    _, client = watched_worker(site)
    used = set(re.findall(r"postroad_\w+", RULES.read_text()))
    until(lambda: used <= set(re.findall(r"^postroad_\w+", client.get("/metrics").text, re.M)))
    promtool("check", "metrics", text=client.get("/metrics").text)
    promtool("check", "rules", RULES)

    series = {
        'postroad_lag_messages{queue="stalled"}': "5x30",
        'postroad_lag_messages{queue="limited"}': "5x30",
        'postroad_oldest_age_seconds{queue="limited"}': "900x30",
        'postroad_limited_tenants{queue="limited"}': "1x30",
        'postroad_limited_tenants{queue="stalled"}': "0x30",
        'postroad_lag_messages{queue="busy"}': "5x30",
        'postroad_messages_total{queue="busy",outcome="ok"}': "0+100x30",
    }
    firing = (
        'ALERTS{alertname="PostroadQueueStalled",queue="stalled",severity="critical",'
        'alertstate="firing"}'
    )
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": "ALERTS", "eval_time": "20m", "exp_samples": [{"labels": firing, "value": 1}]}
        ],
    }
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yml")


@on_sqlite
@pytest.mark.parametrize("address", ["http://x:1", "70000", ""])
def test_a_bad_metrics_address(address, site):
    done = site.cli("worker", "tests.support.scenario:app", f"--metrics={address}")
    assert done.returncode == 2
    assert f"--metrics {address!r} is not an address" in done.stderr
