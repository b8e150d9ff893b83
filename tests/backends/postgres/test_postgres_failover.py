"""Slow sends, synchronous standbys and failover."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from postroad.backends.postgres.batch import to_batch
from tests.support.direct import done, warm_up
from tests.support.rigs.postgres import Server, url_of
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
SLOW_ONCE = """
CREATE SEQUENCE calls;
CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_sleep(600) WHERE nextval('calls') = 1;
    RETURN NULL;
END $$;
CREATE TRIGGER slow AFTER INSERT ON postroad.messages EXECUTE FUNCTION slow();
"""


def count(rig):
    return rig.query("SELECT count(*) FROM postroad.messages")[0][0]


def doctor(site, *flags):
    return site.cli("doctor", "--window", "0.1s", *flags).stdout


def await_standby(server, name):
    """Make commits wait for this standby, and return once new ones do."""
    server.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    server.execute("SELECT pg_reload_conf()")

    def applies():
        with psycopg.connect(url_of(server.port, "postgres")) as db:
            return db.execute("SHOW synchronous_standby_names").fetchone() == (name,)

    until(applies)
    server.execute("CHECKPOINT")  # The checkpointer is what passes the setting on to commits.


@contextmanager
def absent_standby(rig):
    await_standby(rig.server, "absent")
    try:
        yield
    finally:
        await_standby(rig.server, "")


def shorten_timeout(site):
    backend = site.app._registry.connection().broker.backend
    backend._connection._base_timeout = backend.direct_sender._connection._base_timeout = 1


@pytest.fixture(params=["buffered", "direct"])
def prepare(request, site):
    """A function that readies the app for one way of sending, and returns how many it has sent."""
    return lambda: warm_up(site) if request.param == "direct" else 0


def test_a_slow_send_is_cancelled_and_stored_once(site, rig, prepare):
    site.json("queues")
    before = prepare()
    rig.query(SLOW_ONCE)
    shorten_timeout(site)
    site.work.enqueue(1)
    until(lambda: not rig.query("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    assert count(rig) == before + 1


def test_a_send_whose_answer_was_lost_is_stored_once(site, rig, prepare):
    site.deploy(url=rig.proxied_url)
    site.work.enqueue(1)
    prepare()
    with ThreadPoolExecutor() as pool:
        with rig.connect() as db:
            db.execute("LOCK postroad.messages IN SHARE MODE")
            first = pool.submit(site.work.enqueue, 2)
            until(lambda: rig.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
            second = pool.submit(site.work.enqueue, 3)
            rig.proxy.cut()
        first.result(), second.result()
    site.burst()
    assert sorted(done(site)) == [1, 2, 3]


@pytest.mark.parametrize("ending", ["statement_timeout", "cancel", "terminate", "own timeout"])
def test_a_send_waits_for_the_standby_whatever_ends_its_commits_wait(site, rig, ending, prepare):
    site.json("queues")
    rig.query(f"ALTER DATABASE {rig.database} SET client_min_messages = error")
    timeout = 300 if ending == "statement_timeout" else 0
    site.deploy(url=f"{rig.url}?options=-c+statement_timeout%3D{timeout}", send_timeout=90)
    before = prepare()
    if ending == "own timeout":
        shorten_timeout(site)
    waits = set()

    def has_waited_twice():
        waits.update(rig.query(f"SELECT backend_xid::text {WAITING}"))
        if ending in ("cancel", "terminate"):
            rig.query(f"SELECT pg_{ending}_backend(pid) {WAITING}")
        return len(waits) > 1 or sending.done()

    with ThreadPoolExecutor() as pool, absent_standby(rig):
        sending = pool.submit(site.work.enqueue, 1)
        until(has_waited_twice)
        assert not sending.done()
    sending.result()
    assert count(rig) == before + 1


def test_the_first_releases_send_outwaits_a_statement_timeout(site, rig):
    site.json("queues")
    batch = to_batch([site.work_message(1)])
    with (
        rig.connect(autocommit=True, options="-c statement_timeout=1s") as db,
        ThreadPoolExecutor() as pool,
        absent_standby(rig),
    ):
        sending = pool.submit(db.execute, "CALL postroad.run('send', %s, NULL, NULL)", [batch])
        outwaited = f"SELECT 1 {WAITING} AND now() - query_start > '1.5 s'"
        until(lambda: sending.done() or rig.query(outwaited))
        assert not sending.done()


def test_an_absent_standby_costs_at_most_one_claim_of_at_most_once_messages(site, rig):
    site.json("queues")  # The migration could outlast the worker's statement timeout.
    site.deploy(ack="before", concurrency=1)
    site.worker(url=f"{rig.url}?options=-c+statement_timeout%3D200")
    batch = to_batch([site.work_message(n) for n in range(500)])
    waits, counts = set(), []

    def has_failed_often():
        waits.update(rig.query(f"SELECT backend_xid::text {WAITING}"))
        counts.append(count(rig))
        return len(waits) > 6

    with absent_standby(rig):
        rig.query(f"SET synchronous_commit = local; SELECT postroad.store($b${batch}$b$)")
        until(has_failed_often)
        assert "no-standby" in doctor(site, "--json")
    assert len(set(counts)) <= 2


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
@pytest.mark.usefixtures("backend")
def test_nothing_confirmed_is_lost_in_a_failover_over_tls(site, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    with ExitStack() as stack:
        primary = Server()
        stack.callback(primary.stop)
        primary.use_tls(cert, key)
        standby = Server(standby_of=primary)
        stack.callback(standby.stop)
        login = url_of(0, "").partition("@")[0]
        hosts = f"host=127.0.0.1,127.0.0.1&port={standby.port},{primary.port}"
        url = f"{login}@/postgres?{hosts}&sslmode=verify-full&sslrootcert={cert}"

        untrusted = site.cli("queues", "--broker", url.replace(str(cert), "system"))
        assert (untrusted.returncode, "sslrootcert=" in untrusted.stderr) == (2, True)
        until(lambda: "asynchronous" in doctor(site, "--broker", url))
        await_standby(primary, "*")
        site.deploy(url=f"{url}&options=-c+statement_timeout%3D1s", key="key", lease=2)
        site.worker()
        for n in range(20):
            site.work.enqueue(n, key=f"k{n % 2}")

        standby.kill()
        with ThreadPoolExecutor() as pool:
            sending = pool.submit(site.work.enqueue, 20, key="k0")
            flusher = site.app._registry.producer().buffer._flusher
            until(lambda: sending.done() or flusher.backoff.error)
            primary.kill()
            standby.start()
            standby.execute("SELECT pg_promote()")
            sending.result()
        for n in range(21, 30):
            site.work.enqueue(n, key=f"k{n % 2}")
        site.wait_done(range(30))
        site.assert_none_finished_early(["k0", "k1"])
