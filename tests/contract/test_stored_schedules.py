import time
from functools import partial

import pytest
from msgspec.structs import replace

from postroad.client import schedules
from postroad.core.schedule import tick_of
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.stored_schedules import saved, set_back
from tests.support.waiting import until

# It dies when the broker has its ticks, but the store does not know that yet.
DYING_WORKER = """
from postroad.client import schedules
schedules._SEND_TIMEOUT = 0.5
schedules.advance = lambda *_: os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture
def site(site):
    site.use_store()
    return site


def test_each_tick_runs_once_with_several_workers_and_a_kill(site):
    site.deploy(lease=3)
    for n in range(10):
        site.work.schedule(f"customer {n}", every="1h").save(n)
    set_back(site.work, 3 * 3_600)
    site.extended_worker(DYING_WORKER, "--only", "shop.other", tasks={"other": {}}).wait()
    assert [each.last_tick for each in saved(site.work).values()] == [None] * 10

    site.worker("--processes", "2")
    until(lambda: all(each.last_tick for each in saved(site.work).values()))
    site.work.enqueue(10)
    site.wait_done(range(11))
    until(lambda: not (stats := site.stats()).ready and not stats.delayed)
    assert sorted(site.done()) == list(range(11))
    assert all(each.next_tick > time.time() for each in saved(site.work).values())


@pytest.mark.on("postgres", "redis")
def test_a_running_worker_follows_saving_replacing_and_deleting(site):
    site.worker()
    schedule = site.work.schedule("acme", every=1)
    schedule.save(1)
    site.wait_started(2, n=1)
    schedule.save(2)
    site.wait_done([2])
    site.work.schedule("acme").delete()
    deleted_at = time.time()
    site.work.schedule("later", cron="* * * * * *").save(3)
    site.wait_started(3, n=3)
    assert all(tick_of(run.id) <= run.at for run in site.runs())
    assert max(tick_of(run.id) for run in site.runs(n=2)) <= deleted_at


@pytest.mark.on("sqlite", "postgres")
def test_saving_and_deleting_join_a_transaction(site):
    def in_transaction(change, end):
        with ledger.connect(site.database) as db:
            with site.app.transaction(db):
                change()
            getattr(db, end)()
        return [each.body for each in saved(site.work).values()]

    schedule = site.work.schedule("acme", cron="@daily")
    assert saved(site.work) == {}
    assert in_transaction(partial(schedule.save, 1), "rollback") == []
    assert in_transaction(partial(schedule.save, 1), "commit") == ['{"n":1}']
    assert in_transaction(partial(schedule.save, 2), "rollback") == ['{"n":1}']
    assert in_transaction(partial(schedule.save, 2), "commit") == ['{"n":2}']
    assert in_transaction(schedule.delete, "rollback") == ['{"n":2}']
    assert in_transaction(schedule.delete, "commit") == []


@pytest.mark.on("postgres")
def test_a_schedule_that_is_locked_or_cannot_be_followed_holds_up_no_other(site):
    for n, name in enumerate(["locked", "unknown zone", "other"]):
        site.work.schedule(name, every="1h").save(n)
    set_back(site.work, 3_600)
    timing = schedules.Timing(cron="@daily", timezone="Mars/Olympus")
    name = schedules.record_name("shop.work", "unknown zone")
    store = site.app._registry.producer().schedules
    io_thread.run(store.update([(name, lambda old, _: replace(old, timing=timing))]))
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.work.schedule("locked", every="1h").save(3)
        worker = site.worker()
        until(lambda: saved(site.work)["other"].last_tick, timeout=20)
    site.wait_done([2, 3])
    assert "Mars/Olympus" in worker.log


@pytest.mark.on("sqlite", "postgres", "redis")
def test_removing_a_queue_deletes_its_schedules_and_no_others(site):
    site.deploy(tasks={"other": {}})
    for task in (site.work, site.tasks["other"]):
        task.enqueue()
        task.schedule("acme", every="1h").save()
    site.json("remove", "shop.work", "--yes")
    assert (list(saved(site.work)), list(saved(site.tasks["other"]))) == ([], ["acme"])
