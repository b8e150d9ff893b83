import asyncio
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from postroad import App, QueueFull, event
from postroad.backends.shared.migrations import MigrationStep
from postroad.backends.sqlite import schema
from postroad.backends.sqlite.file import SQLiteFile
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.inline import ready
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite")


def wal_size(rig):
    return rig.path.with_name(f"{rig.path.name}-wal").stat().st_size


def patient_worker(site, *flags):
    """Start a worker that gives a lease's holder 5 s, as a busy machine may keep it that long."""
    code = "from postroad.backends.sqlite import consumer; consumer._RECLAIM_GRACE *= 20"
    return site.extended_worker(code, *flags)


def test_eight_processes_share_a_new_file_through_a_ten_second_lock(site, rig):
    site.deploy(lease=2)
    send = "for n in range({0}, {0} + 100): scenario.work.enqueue(n); time.sleep(0.03)"
    workers = [patient_worker(site) for _ in range(4)]
    senders = [site.script(send.format(n * 100)) for n in range(4)]
    site.work.enqueue(400, script=["wait:go"])
    site.wait_started(n=400)
    with rig.locked():
        time.sleep(10)  # The fault itself: five leases long.
    assert [sender.wait() for sender in senders] == [0] * 4
    site.wait_done(range(400))
    site.open("go")
    site.wait_done([400])
    assert sorted(run.n for run in site.runs()) == list(range(401))
    assert not any("locked" in process.log for process in workers + senders)


def test_a_worker_that_starts_as_a_long_lock_ends_takes_nothing_over(site, rig):
    site.deploy(lease=1)
    site.work.enqueue(1, script=["wait:go"])
    patient_worker(site)
    site.wait_started()
    for _ in range(3):
        with rig.locked():
            patient_worker(site)
            time.sleep(2)  # The fault itself.
        until(lambda: rig.query("SELECT due FROM postroad_messages")[0][0] > time.time())
    site.open("go")
    assert patient_worker(site, "--burst").wait() == 0
    assert len(site.runs()) == 1


def test_a_send_behind_a_lock_raises_after_the_timeout(site, rig):
    site.work.enqueue(1)
    site.deploy(send_timeout=0.3)
    with rig.locked():
        with pytest.raises(TimeoutError, match=r"within 0\.3 s"):
            site.work.enqueue(2)
        with pytest.raises(TimeoutError, match=r"within 0\.3 s"):
            asyncio.run(site.work.aenqueue(3))


def test_the_wal_shrinks_after_a_long_reader_ends(site, rig):
    site.work.enqueue(0)
    with rig.connect() as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM postroad_messages").fetchall()
        for n in range(20):
            site.work.enqueue(n, pad="x" * 2**20)
        assert wal_size(rig) > 20 * 2**20
    site.work.enqueue(1)
    site.work.enqueue(2)
    assert wal_size(rig) <= 4 * 2**20


def test_the_log_expires_and_the_file_shrinks(rig):
    @event("short.lived", retention=1)
    @dataclass
    class ShortLived:
        pad: str

    app = App("shop", broker=rig.url)
    with app.batch():
        for _ in range(40):
            app.publish(ShortLived("x" * 2**20))
    broker = app._registry.connection().broker

    def is_gone():
        io_thread.run(broker.prune())
        return not rig.query("SELECT 1 FROM postroad_log") and rig.path.stat().st_size < 12 * 2**20

    until(is_gone)


def test_commits_are_synced_and_checkpoints_are_ours(rig):
    file = SQLiteFile(str(rig.path))
    pragmas = ("journal_mode", "synchronous", "wal_autocheckpoint")
    settings = [file.connection().execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas]
    file.close()
    assert settings == ["wal", 2, 0]


def test_a_file_with_the_users_own_tables_keeps_them(site, rig):
    rig.query("CREATE TABLE messages AS SELECT 'mine' AS text")
    rig.query("PRAGMA user_version = 77")
    site.work.enqueue(1)
    assert rig.query("SELECT text, user_version FROM messages, pragma_user_version") == [
        ("mine", 77)
    ]


def test_a_newer_format_is_refused(site, rig):
    site.burst()
    rig.query("UPDATE postroad_version SET version = 99")
    for done in (site.cli("queues"), site.cli("enqueue", "shop.work", "{}")):
        assert done.returncode == 2
        assert "format version 99" in done.stderr


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_file_gets_the_steps_that_it_lacks(site, rig, tmp_path, monkeypatch, in_transaction):
    site.burst()
    (tmp_path / "step.sql").write_text("CREATE TABLE postroad_new (n);\n")
    step = MigrationStep(-99, tmp_path / "step.sql")
    monkeypatch.setattr(schema, "STEPS", [*schema.STEPS, step])
    if in_transaction:
        with ledger.connect(rig.url) as db, site.app.transaction(db):
            site.work.enqueue(1)
    else:
        site.work.enqueue(1)
    assert rig.query("SELECT count(*) FROM postroad_new") == [(0,)]
    # The first release refuses a version above 1. This worker does not know the new step either.
    assert rig.query("SELECT max(version) FROM postroad_version") == [(1,)]
    site.burst()
    assert site.done() == [1]


def test_a_full_disk_is_queue_full_and_loses_nothing(site):
    site.work.enqueue(1)
    database = site.app._registry.connection().broker.backend._database
    io_thread.run(database.read("PRAGMA max_page_count = 100"))
    with pytest.raises(QueueFull, match="is full"):
        site.work.enqueue(2, pad="x" * 2**20)
    assert ready(site.app) == {"shop.work": 1}


def test_a_file_deleted_under_a_worker_is_made_again(site, rig):
    worker = site.worker()
    site.work.enqueue(1)
    site.wait_done([1])
    until(lambda: site.stats().unacked == 0)
    with rig.safe_to_freeze():
        worker.freeze()
    for path in rig.path.parent.glob("broker.db*"):
        path.unlink()
    worker.thaw()
    site.work.enqueue(2)
    site.wait_done([2])


def test_a_fork_holds_its_own_locks_after_its_parent_has_gone(site):
    parent = site.script("""
scenario.work.enqueue(0)
if os.fork():
    while not (scenario.folder / "gate-forked").exists():
        time.sleep(0.01)
    from postroad.runtime import io_thread
    io_thread.run(scenario.app._registry.connection().broker.close())
else:
    scenario.work.enqueue(1)
    (scenario.folder / "gate-forked").touch()
    while not (scenario.folder / "gate-alone").exists():
        time.sleep(0.01)
    scenario.work.enqueue(2)
    print("sent")
    os._exit(0)
""")
    assert parent.wait() == 0
    site.open("alone")
    until(lambda: "sent" in parent.log)
    site.burst()
    assert sorted(site.done()) == [0, 1, 2]


def test_a_claim_ends_at_4_mib_however_much_is_asked_for(app):
    task = app.task("work")(lambda text: None)
    for _ in range(5):
        task.enqueue("x" * 1_500_000)

    async def claim():
        source = ConsumerSpec(task._handler.spec, lease=30, ack_first=False)
        broker = app._registry.connection().broker
        consumer = broker.consumer([source], SimpleNamespace(wake=lambda: None))
        taken = await consumer.settle_and_fetch(
            [], [Credit("shop.work", count=5, bytes=2**30, depth=5)]
        )
        await consumer.close()
        return taken

    assert len(io_thread.run(claim())) == 3
