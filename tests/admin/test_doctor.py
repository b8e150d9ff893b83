"""Findings from real brokers and real workers. `test_doctor_catalogue.py` has many more cases."""

import json
import re
import sqlite3
import time
from collections import deque
from contextlib import closing

import pytest

from postroad.admin.doctor import check_settings, examine
from postroad.admin.snapshots import take_snapshot
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.cli import call_cli
from tests.support.processes import run_cli
from tests.support.scenario import Changed
from tests.support.waiting import until

on_sqlite = pytest.mark.on("sqlite")


def finding(site, check, meanwhile=lambda: None, window=2.5):
    """Watch over a sliding window until the check has something to say."""
    connections, looks = site.app._registry.connections(), deque()

    def found():
        meanwhile()
        looks.append(io_thread.run(take_snapshot(connections)))
        while looks[-1].at - looks[min(1, len(looks) - 1)].at > window:
            looks.popleft()
        if looks[-1].at - looks[0].at < window:
            return None
        findings = examine(connections, looks[0], looks[-1], [])
        return next((each for each in findings if each.check == check), None)

    return until(found)


def settings(site):
    return io_thread.run(check_settings(site.app._registry.connections()))


def doctor(site, *args):
    env = {"POSTROAD_BROKER": site.rig.url, "POSTROAD_STORE": site.store or ""}
    done = call_cli("doctor", "--json", "--window=0.2s", *args, env=env)
    return done.returncode, {each["check"]: each for each in json.loads(done.stdout)}


def snapshot(site):
    return io_thread.run(take_snapshot(site.app._registry.connections()))


def last_reported_calls(site):
    return [each.queues["shop.work"].calls for each in snapshot(site).last_reports]


def steadily(site, per_second, **payload):
    start, sent = time.monotonic(), [0]

    def send():
        with site.app.batch():
            while sent[0] < (time.monotonic() - start) * per_second:
                sent[0] += 1
                site.work.enqueue(sent[0], **payload)

    return send


def test_no_consumers_then_dead_letters_then_health(site, backend):
    if backend == "sqs":  # It does not tell of its consumers, so workers' reports must.
        site.use_store()
    site.work.enqueue(1, script=["reject:no such card"])
    finding(site, "no-consumers", window=0.1)
    code, found = doctor(site)
    assert (code, found["no-consumers"]["queue"]) == (1, "shop.work")
    assert "1 ready" in found["no-consumers"]["evidence"]
    site.burst()
    assert "postroad dead list shop.work" in finding(site, "dead-letters", window=0.1).remedy
    site.json("dead", "purge", "shop.work", "--all", "--yes")
    until(lambda: site.stats().dead == 0)
    code, found = doctor(site)
    assert (code, found["naming"]["evidence"]) == (0, "shop.work.")


@on_sqlite
def test_it_prints_the_finding_its_evidence_and_its_remedy(site):
    site.work.enqueue(1)
    done = site.cli("doctor", "--window=0.1s")
    assert re.search(r"Problem +shop.work: .*\nEvidence +1 ready.*\n +Remedy +Start", done.stdout)
    assert "1 problem in 1 queue" in done.stdout


@on_sqlite
def test_stuck_handlers(site):
    site.worker()
    site.work.enqueue(1)
    site.wait_done([1])
    receipt = site.work.enqueue(2, script=["wait:never"])
    found = until(lambda: (f := finding(site, "stuck-handlers")).severity == "problem" and f)
    assert f"postroad trace {receipt.tid}" in found.remedy


@on_sqlite
def test_prefetch_that_is_too_high(site):
    with site.app.batch():
        for n in range(300):
            site.work.enqueue(n, script=["sleep:0.3"])
    site.worker(prefetch=200, concurrency=1)
    assert "runs 1 at a time" in finding(site, "prefetch-too-high").evidence


@on_sqlite
def test_falling_behind_says_how_many_workers_to_add(site):
    site.worker(concurrency=1)
    send = steadily(site, 30, script=["sleep:0.1"])
    found = until(
        lambda: (f := finding(site, "falling-behind", send)) and "in all" in f.remedy and f
    )
    added, total = re.match(
        r"Add (\d+) workers?, for (\d+) in all.*drains in", found.remedy
    ).groups()
    assert int(total) == int(added) + 1 >= 3  # Each handles ten a second at most.


@on_sqlite
def test_a_slow_dependency_is_named_by_a_worker_that_never_saw_it_fast(site):
    worker = site.worker()
    for n in range(50):
        site.work.enqueue(n)
    until(
        lambda: (usual := snapshot(site).usual_times.get("shop.work")) and usual.timing.calls > 19
    )
    worker.kill()
    site.worker()
    found = finding(site, "slow-dependency", steadily(site, 5, script=["sleep:1"]))
    assert "More workers would only add" in found.remedy


@pytest.mark.on("sqlite", "postgres", "redis", "rabbitmq", "sqs")
def test_the_only_worker_is_killed_while_it_holds_every_message(site):
    site.use_store()
    worker = site.worker(lease="15m")
    for n in range(3):
        site.work.enqueue(n, script=["wait:never"])
    site.wait_started(3)
    until(lambda: [each.queues["shop.work"].held for each in snapshot(site).heartbeats] == [3])
    worker.kill()
    found = finding(site, "no-consumers", window=3)
    assert found.severity == "problem"
    assert re.match("3 ready|0 ready, 3 unacked in a worker that is gone", found.evidence)


@on_sqlite
@pytest.mark.parametrize(
    "command",
    ["doctor", "trace 42", "dead list shop.work", "schedules", "status a.b 42", "cancel a.b 42"],
)
def test_a_mistyped_sqlite_path_is_refused_and_not_created(site, command):
    folder = site.folder / "empty"
    folder.mkdir()
    done = call_cli(*command.split(), "--broker", f"sqlite:///{folder}/postraod.db")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{folder}/postraod.db does not exist" in done.stderr
    assert list(folder.iterdir()) == []


def test_queues_warns_of_a_missing_sqlite_file_and_lists_none(tmp_path):
    done = call_cli("queues", "--json", "--broker", f"sqlite:///{tmp_path}/postraod.db")
    assert (done.returncode, done.stdout.strip()) == (0, "[]")
    assert f"{tmp_path}/postraod.db does not exist" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_app_in_the_wrong_folder_is_not_called_healthy(tmp_path):
    code = "from postroad import App\napp = App('shop')\n@app.task('mail.send')\ndef send(): ..."
    (tmp_path / "shop.py").write_text(code)
    done = run_cli("doctor", "shop:app", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.glob("*.db"))) == (2, [])
    assert run_cli("queues", "--app=shop:app", cwd=tmp_path).returncode == 0  # It makes the file.
    done = run_cli("doctor", "shop:app", "--window=0.1s", cwd=tmp_path)
    assert re.search("This broker has no queue.*No problem but 1 warning", done.stdout, re.DOTALL)


@on_sqlite
def test_another_programs_sqlite_file_is_refused_and_left_unchanged(site):
    path = site.folder / "orders.db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE orders (id)")
    content = path.read_bytes()
    done = call_cli("doctor", "--broker", f"sqlite:///{path}")
    assert (done.returncode, path.read_bytes()) == (2, content)
    assert "has none of Postroad's tables" in done.stderr


@on_sqlite
def test_a_mistyped_store_is_a_problem_and_is_not_created(site):
    site.work.enqueue(1)
    site.store = f"sqlite:///{site.folder}/stroe.db"
    code, found = doctor(site)
    assert (code, found["store-down"]["severity"]) == (1, "problem")
    assert "stroe.db does not exist" in found["store-down"]["evidence"]
    assert not list(site.folder.glob("stroe*"))


@on_sqlite
def test_a_pause_in_a_mistyped_store_says_that_no_worker_uses_it(site):
    site.work.enqueue(1)
    assert site.cli("pause", "shop.work").stderr == ""
    site.store = f"sqlite:///{site.folder}/store.db"
    site.deploy()
    site.worker()
    until(lambda: site.cli("pause", "shop.work").stderr == "")
    site.store = f"sqlite:///{site.folder}/stroe.db"
    for command in "pause", "resume":
        warning = site.cli(command, "shop.work").stderr
        assert f"no running worker of shop.work reports to the store {site.store}" in warning


@on_sqlite
def test_a_message_that_always_fails(site):
    site.worker(attempts=None)
    receipt = site.work.enqueue(1, script=["fail_until:never"])
    evidence = finding(site, "poison", window=0.1).evidence
    assert re.search(f"{receipt.tid} has failed .*: ValueError: 1 fails for now", evidence)


@on_sqlite
def test_failures_are_still_named_after_their_worker_is_killed(site):
    site.deploy(min_backoff="1h", max_backoff="1h")
    worker = site.worker()
    for n in range(4):
        site.work.enqueue(n, script=["fail_until:never"])
    until(lambda: any(each.failed_in_a_row == 4 for each in last_reported_calls(site)))
    worker.kill()
    site.worker()
    found = finding(site, "failing", window=0.1)
    assert (found.severity, found.finding[:19]) == ("problem", "Every attempt fails")
    assert "postroad pause shop.work" in found.remedy
    assert "Reject" not in found.remedy


@on_sqlite
def test_a_batch_counts_as_one_call_and_one_that_gathers_raises_no_alarm(site):
    site.extended_worker(
        """
        @app.on(Changed, group="b", batch_size=150, batch_wait="1h", start="earliest")
        def insert(things: list[Changed]) -> None: ...
    """,
        "--only=shop.b",
    )
    with site.app.batch():
        for n in range(270):
            site.app.publish(Changed(n))

    def reports():
        return [each.queues["shop.b"] for each in snapshot(site).heartbeats]

    [report] = until(lambda: [r for r in reports() if r.held == 120 and r.totals.count("ok")])
    assert (report.calls.timing.calls, report.calls.timing.messages) == (1, 150)
    assert [each for each in doctor(site)[1].values() if each["queue"] == "shop.b"] == []


@on_sqlite
def test_an_open_breaker_and_a_pause(site):
    site.worker(breaker=[1, 600])
    site.work.enqueue(1, script=["fail:1"])
    assert "attempt 1 of 1 fails" in finding(site, "breaker-open", window=0.1).evidence
    site.cli("pause", "shop.work")
    assert finding(site, "paused", window=0.1).severity == "warning"


@pytest.mark.on("rabbitmq")
def test_more_workers_than_partitions(site):
    site.use_store()
    for _ in range(2):
        site.worker(key="key", partitions=1)
    found = finding(site, "more-workers-than-partitions", window=0.1)
    assert "2 workers share 1 partition" in found.evidence


@on_sqlite
def test_an_abandoned_subscription(site):
    site.deploy(groups={"old": {}})
    site.app.publish(Changed(1))
    site.deploy()
    site.worker()
    found = finding(site, "abandoned-subscription", window=0.1)
    assert (found.queue, found.severity) == ("shop.old", "problem")


def test_a_store_without_a_broker(tmp_path):
    code = "from postroad import App\napp = App('shop', store='sqlite:///store.db')"
    code += "\n@app.task('mail.send')\ndef send(): ..."
    (tmp_path / "shop.py").write_text(code)

    def run(*args, **env):
        return run_cli(*args, "shop:app", cwd=tmp_path, env=env)

    assert "shop has a store but no broker" in run("worker", "--burst").stderr
    assert "no-broker" in run("doctor", "--json", "--window=0.1s").stdout
    done = run("doctor", "--json", "--window=0.1s", POSTROAD_BROKER="sqlite:///postroad.db")
    assert (json.loads(done.stdout), done.stderr) == ([], "")


@on_sqlite
def test_an_outbox_that_nobody_relays(site):
    site.store = f"sqlite:///{site.folder}/store.db"
    site.use_store(transactional=True)
    site.work.enqueue(0)
    with ledger.connect(site.store) as db, site.app.transaction(db):
        site.work.enqueue(1)
    assert "1 wait in the outbox" in finding(site, "outbox-backlog", window=0.1).evidence


@pytest.mark.on("redis")
def test_unsafe_redis_settings(site, rig):
    assert settings(site) == []
    rig.ask("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    try:
        code, found = doctor(site)
    finally:
        rig.ask("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert (code, found["unsafe-setting"]["remedy"]) == (1, "Set maxmemory-policy noeviction.")
    with rig.refusing_writes():
        assert [each.check for each in settings(site)] == ["broker-full"]


@pytest.mark.on("postgres")
def test_unsafe_postgres_settings_and_a_long_transaction(site, rig, monkeypatch):
    assert settings(site) == []
    rig.query("ALTER SYSTEM SET autovacuum = off")
    try:
        rig.query("SELECT pg_reload_conf()")
        assert until(lambda: settings(site))[0].remedy == "Set autovacuum = on."
    finally:
        rig.query("ALTER SYSTEM RESET autovacuum")
        rig.query("SELECT pg_reload_conf()")
    until(lambda: not settings(site))

    monkeypatch.setattr("postroad.backends.postgres.health._LONG_SECONDS", 0)
    with rig.connect() as db:
        db.execute("SELECT pg_current_xact_id()")
        rig.query(
            "DO $$ BEGIN FOR i IN 0..1100 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
        )
        assert any(f"({db.info.backend_pid})" in each.remedy for each in settings(site))


@pytest.mark.on("rabbitmq")
def test_a_rabbitmq_policy_that_deletes_queues(site, rig, monkeypatch):
    site.work.enqueue(1)
    policy = {"pattern": "^shop", "definition": {"expires": 3_600_000}, "apply-to": "queues"}
    rig.node.api("PUT", f"policies/{rig.vhost}/expiry", policy)
    monkeypatch.setenv("POSTROAD_RABBITMQ_API", f"http://127.0.0.1:{rig.node.api_port}")
    code, found = doctor(site)
    assert code == 1
    assert "'expiry' sets expires" in found["unsafe-setting"]["evidence"]
