"""Connecting, the schema, poolers and wake-ups."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from postroad import App, QueueFull
from postroad.backends import create_broker
from postroad.backends.postgres import schema
from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.schema import VERSION
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.direct import warm_up
from tests.support.ports import free_port
from tests.support.processes import run_cli
from tests.support.rigs.postgres import PASSWORD, url_of
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")

GRANTS = """
GRANT USAGE ON SCHEMA postroad TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA postroad TO {role};
GRANT USAGE ON ALL SEQUENCES IN SCHEMA postroad TO {role};
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA postroad TO {role};
"""


def refusal(url):
    done = run_cli("queues", "--broker", url)
    assert done.returncode == 2, done.stderr
    assert "s3cret" not in done.stdout + done.stderr
    return done.stderr


def test_a_misconfiguration_is_refused_with_the_remedy(rig):
    port = rig.server.port
    assert "Check the user and the password" in refusal(url_of(port, "postgres", password="s3cret"))
    assert "Create the database" in refusal(url_of(port, "nowhere"))
    assert "libpq's connection parameters" in refusal(f"{rig.url}?sslmode=perhaps")
    assert "libpq's connection parameters" in refusal(f"{rig.url}?colour=blue")
    assert "percent-encode" in refusal(f"postgresql://tester:{PASSWORD}@127.0.0.1:{port}/postgres")
    with rig.server.rig(None, "ENCODING LATIN1 TEMPLATE template0") as latin:
        assert "ENCODING 'UTF8'" in refusal(latin.url)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", "postgresql+asyncpg"])
def test_other_spellings_of_the_url_work(site, rig, scheme):
    site.deploy(url=rig.url.replace("postgresql", scheme, 1))
    site.work.enqueue(1)
    assert site.stats().ready == 1


@pytest.mark.parametrize(
    "query",
    [
        "host=127.0.0.1:{port}&host=127.0.0.1:{closed}",
        "host=127.0.0.1&port={port}&host=127.0.0.1&port={closed}",
        "host=127.0.0.1&port={port}&ssl=prefer&prepared_statement_cache_size=0",
    ],
)
def test_options_of_sqlalchemy_and_asyncpg_work(site, rig, query):
    login = rig.url.partition("@")[0]
    query = query.format(port=rig.server.port, closed=free_port())
    site.deploy(url=f"{login}@/{rig.database}?{query}")
    site.work.enqueue(1)
    assert site.stats().ready == 1


@pytest.mark.parametrize("password", ["a+b", "a b"])
def test_a_login_in_the_query_may_have_a_plus_and_an_at_sign(site, rig, password):
    role = f"{rig.database}@corp.com"
    rig.query(f"""CREATE ROLE "{role}" SUPERUSER LOGIN PASSWORD '{password}'""")
    site.deploy(url=f"postgresql://{rig.url.partition('@')[2]}?user={role}&password=a+b")
    site.work.enqueue(1)
    assert site.stats().ready == 1


def test_many_connections_may_find_no_schema_together(rig):
    rig.query(f"ALTER DATABASE {rig.database} SET default_transaction_isolation = serializable")
    brokers = [create_broker(BrokerURL(rig.url)) for _ in range(12)]
    for started in [io_thread.submit(broker.inspector.catalog()) for broker in brokers]:
        assert started.result().queues == {}
    for broker in brokers:
        io_thread.run(broker.close())
    assert rig.query("SELECT count(*) FROM postroad.migrations") == [(len(schema.STEPS),)]


def test_a_newer_schema_is_refused(site, rig):
    assert f"schema version {VERSION}" in site.cli("migrate").stdout
    rig.query("INSERT INTO postroad.migrations VALUES (%s)", VERSION + 1)
    assert "Upgrade Postroad" in refusal(rig.url)


def test_an_older_schema_is_upgraded_and_keeps_its_messages(site, rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "STEPS", schema.STEPS[:5])
        rig.query(schema.migration_script())
    message = site.work_message(1)
    rig.query(f"SELECT postroad.store($batch${to_batch([message])}$batch$)")
    site.burst()
    assert site.done() == [1]
    recorded = rig.query("SELECT max(version), count(*) FROM postroad.migrations")
    assert recorded == [(6, len(schema.STEPS))]  # The first release refuses a version above 6.


def test_an_additive_step_of_a_later_release_locks_nobody_out(site, rig):
    site.json("queues")
    rig.query("INSERT INTO postroad.migrations VALUES (-99)")
    site.work.enqueue(1)
    assert site.stats().ready == 1


def test_a_role_without_ddl_rights_works_once_the_printed_sql_is_applied(site, rig):
    role = f"app_of_{rig.database}"
    rig.query(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    url = url_of(rig.server.port, rig.database, user=role)
    assert "postroad migrate" in refusal(url)
    script = run_cli("migrate", "--sql").stdout
    rig.query("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC")
    rig.query(script)
    rig.query(script)
    rig.query(GRANTS.format(role=role).partition("GRANT EXECUTE")[0])
    assert "EXECUTE ON ALL ROUTINES" in refusal(url)
    rig.query(GRANTS.format(role=role))
    site.deploy(url=url, groups={"a": {"start": "earliest"}})
    site.app.publish(Changed(1, "k"))
    site.work.enqueue(2, script=["reject:no"])
    warnings = [line for line in site.burst().log.splitlines() if "WARNING" in line]
    # A busy machine draws the warnings about stalls.
    assert [line for line in warnings if not re.search("stood still|blocked the event", line)] == []
    assert (site.done(), site.stats().dead) == ([1], 1)


@pytest.mark.usefixtures("backend")
def test_migrate_refuses_other_brokers(tmp_path):
    done = run_cli("migrate", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "is not PostgreSQL" in done.stderr


@pytest.mark.usefixtures("backend")
def test_a_batch_is_built_without_psycopg():
    code = "import sys, postroad.backends.postgres.batch; sys.exit('psycopg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_full_disk_is_a_full_queue(site, rig):
    site.work.enqueue(1)
    with rig.refusing_writes(), pytest.raises(QueueFull, match="Make room"):
        site.work.enqueue(2)


def test_lax_or_strict_defaults_of_the_database_change_nothing(site, rig):
    site.cli("migrate")
    rig.query(f"""
        ALTER DATABASE {rig.database} SET synchronous_commit = off;
        ALTER DATABASE {rig.database} SET default_transaction_isolation = serializable;
        ALTER DATABASE {rig.database} SET extra_float_digits = -10;
        CREATE TABLE seen (durability text, isolation text);
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES
                (current_setting('synchronous_commit'), current_setting('transaction_isolation'));
            RETURN NULL;
        END $$;
        CREATE TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON postroad.messages
        EXECUTE FUNCTION see();
    """)
    before = time.time()
    site.work.enqueue(1, script=["reject:no"])
    site.burst()
    assert rig.query("SELECT DISTINCT * FROM seen") == [("on", "read committed")]
    assert site.dead()[0]["published_at"][:16] >= time.strftime("%FT%R", time.gmtime(before))
    warm_up(site)
    assert rig.query("SELECT DISTINCT durability FROM seen") == [("on",)]


def test_everything_works_through_pgbouncer_in_transaction_mode(site, rig):
    with rig.pooled() as url:
        site.deploy(url=url, key="key", groups={"a": {"start": "earliest"}})
        worker = site.worker("--processes", "2")
        for n in range(60):
            site.work.enqueue(n, key=f"k{n % 5}", script=["fail:1"] if n % 9 == 0 else [])
        site.app.publish(Changed(60, "k", ["reject:no"]))
        site.wait_done(range(60))
        site.assert_key_order(queue="shop.work")
        until(lambda: site.stats("shop.a").dead)
        for command in ("dead redrive shop.a --all", "replay shop.a --since earliest"):
            assert run_cli(*command.split(), "--broker", url).returncode == 0
        site.wait_started(3, n=60)
        assert worker.stop() == 0
        assert "will be tried again" not in worker.log
        assert "Cannot connect" in refusal(f"{url}_gone")


def test_sends_are_announced_by_queue(site, rig):
    site.deploy(groups={"a": {}})
    with rig.connect(autocommit=True) as db:
        db.execute("LISTEN postroad")
        site.work.enqueue(1)
        site.app.publish(Changed(2, "k"))
        heard = {each.payload for each in db.notifies(timeout=45, stop_after=2)}
    assert heard == {"shop.work", "shop.a"}


@contextmanager
def stalled_notifier(rig):
    """A commit that holds NOTIFY's server-wide lock while it waits for a standby."""

    def standby(name):
        rig.query(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        rig.query("SELECT pg_reload_conf()")

    def waiting():
        return rig.query("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'")

    def notify_until_stalled():  # The setting takes a moment to apply.
        while not over.is_set():
            rig.query("SET synchronous_commit = on; INSERT INTO notes DEFAULT VALUES; NOTIFY other")

    over = threading.Event()
    rig.query("CREATE TABLE notes ()")
    with ThreadPoolExecutor(1) as pool:
        standby("absent")
        try:
            pool.submit(notify_until_stalled)
            until(waiting)
            yield
        finally:
            over.set()
            standby("")


def test_wake_ups_do_not_serialise_the_commits_of_fifty_senders(site, rig):
    def send(n):
        app = App("shop", broker=f"{rig.url}?application_name=sender{n}")

        @app.task
        def work(n: int): ...

        work.enqueue(n)
        work.enqueue(50 + n)

    rig.query(f"ALTER DATABASE {rig.database} SET synchronous_commit = local")
    site.cli("migrate")
    with stalled_notifier(rig), ThreadPoolExecutor(50) as senders:
        list(senders.map(send, range(50)))
        assert site.stats().ready == 100
