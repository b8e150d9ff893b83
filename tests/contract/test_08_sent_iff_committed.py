import os
import random
import sys
import time
from contextlib import suppress

import pytest

from tests.support import ledger
from tests.support.processes import POSTROAD
from tests.support.scenario import Changed
from tests.support.waiting import until


@pytest.fixture
def site(site):
    site.use_store(transactional=True)
    return site


@pytest.mark.smoke
def test_only_committed_sends_run_and_not_before_the_commit(site):
    site.deploy(groups={"a": {}})
    site.worker()
    with suppress(KeyError), ledger.connect(site.database) as db:
        with site.app.transaction(db):
            site.work.enqueue(1)
            site.app.publish(Changed(2, "k"))
        raise KeyError
    with ledger.connect(site.database) as db:
        with suppress(KeyError), site.app.transaction(db):  # Only this block is rolled back.
            site.work.enqueue(6)
            raise KeyError
        with site.app.transaction(db):
            receipts = [site.work.enqueue(3), site.app.publish(Changed(4, "k"))]
            due_at = time.time() + 1.99
            site.work.using(delay=2).enqueue(5)
        time.sleep(1)  # A late commit.
        committed_at = time.time()
    site.wait_done([3, 4, 5])
    site.burst()
    assert sorted(run.n for run in site.runs()) == [3, 4, 5]
    assert {r.id for r in receipts} < {run.id for run in site.runs()}
    assert min(run.at for run in site.runs()) >= committed_at
    assert site.runs(n=5)[0].at >= due_at


def test_a_publishers_own_subscription_misses_nothing_before_its_first_worker(site):
    start = "earliest" if site.rig.features.replay else "now"
    site.deploy(groups={"now": {}, "all": {"start": start}})
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.app.publish(Changed(1, "k"))
    site.burst("--only", "shop.work")
    site.burst()
    assert {run.queue for run in site.runs()} == {"shop.now", "shop.all"}


def test_key_order_holds_while_the_relay_is_killed(site):
    site.deploy(key="key", kind="async", lease=2)
    sender = site.script("""
for start in range(0, 900, 3):
    with ledger.connect(scenario._database) as db, scenario.app.transaction(db):
        for n in range(start, start + 3):
            scenario.work.enqueue(n, key=str(n % 7))
""")
    for progress in (100, 400):
        worker = site.worker(shorten=["LEADER_LEASE"])
        until(lambda progress=progress: len(site.done()) >= progress)
        worker.kill()
    site.worker("--processes", "2")
    assert sender.wait() == 0
    site.wait_done(range(900))
    assert len({(run.n, run.id) for run in site.runs()}) == 900
    site.assert_none_finished_early(keys=map(str, range(7)))


@pytest.mark.needs(remote=True)
def test_the_application_goes_on_committing_while_the_broker_is_down(site, rig, tmp_path):
    site.store = f"sqlite:///{tmp_path}/own.db"
    site.deploy(groups={"a": {}})
    site.worker()
    with rig.crashed():
        for n in range(20):
            with ledger.connect(site.database) as db, site.app.transaction(db):
                site.app.publish(Changed(n, "k"))
    site.wait_done(range(20))
    assert list(dict.fromkeys(site.done())) == list(range(20))


@pytest.mark.on("sqlite", "postgres", "rabbitmq")
@pytest.mark.long
@pytest.mark.heavy
def test_every_committed_order_is_charged_once_whatever_is_killed(site, rig, backend, request):
    if backend == "rabbitmq":
        site.store = request.getfixturevalue("postgres_url")
        site.deploy()
    for table in ("orders", "charges"):
        ledger.create(site.database, table)
    commands = [[sys.executable, "-m", "tests.support.checkout", str(n)] for n in range(3)]
    commands += [[*POSTROAD, "worker", "tests.support.checkout:app"]] * 2
    (allowed := site.folder / "allowed").touch()
    running = [site.spawn(command) for command in commands]
    rng, kills = random.Random(7), 0

    def progress():
        return sum(path.stat().st_size for path in site.folder.glob("progress-*"))

    def restart_killed():
        for at, process in enumerate(running):
            if not process.is_running() and process.wait() != 0:
                running[at] = site.spawn(commands[at])

    while progress() < 6_300:
        mark = min(progress() + 300, 6_300)
        os.truncate(allowed, mark // 3 + 100)
        until(lambda mark=mark: restart_killed() or progress() >= mark)
        running[rng.randrange(3) if kills % 2 else rng.choice([3, 4])].kill()
        kills += 1
        if kills == 5 and rig.features.remote:
            with rig.crashed():
                pass
    until(lambda: restart_killed() or not any(sender.is_running() for sender in running[:3]))
    committed = sorted(set(ledger.rows(site.database, "orders")))
    assert committed == [n for n in range(2_200) if n % 11]
    assert kills >= 10

    def receipts():
        path = site.folder / "receipts"
        return set(path.read_text().splitlines()) if path.exists() else set()

    for mark in range(100, 2_001, 100):  # The deadline is for a standstill, not for all the work.
        until(lambda mark=mark: len(receipts()) >= mark)
    assert site.spawn([*commands[-1], "--burst"]).wait() == 0
    assert ledger.rows(site.database, "charges") == committed
    assert sorted(int(receipt.split()[0]) for receipt in receipts()) == committed
