import time

import pytest

from postroad import TaskFailed
from postroad.core.schedule import tick_of
from tests.support import ledger
from tests.support.waiting import SHORT_LEASE, until


@pytest.fixture
def site(site):
    site.use_store()
    return site


def test_a_backlog_collapses_to_the_last_send_of_each_key(site):
    tasks = {"quiet": {"debounce": 0.5}, "eager": {"debounce": 0}}
    site.deploy(tasks={name: own | {"key": "key", "prefetch": 10} for name, own in tasks.items()})
    with site.app.batch():
        for n in range(60):
            for task in site.tasks.values():
                task.enqueue(n, "ab"[n % 2])
    site.worker()
    for name in tasks:
        site.wait_done([58, 59], name=name)
        # SQS keeps no order, and Kafka none between partitions, so some keys may run twice.
        assert len(site.runs(name=name)) <= 6


def test_a_send_during_a_run_runs_after_it_also_if_that_worker_is_killed(site):
    site.deploy(key="key", debounce=0, lease=SHORT_LEASE)
    worker = site.worker()
    for n, key in ((1, "ends"), (11, "dies")):
        site.work.enqueue(n, key, [f"wait:{key}"])
    site.wait_started(2)
    for n, key in ((2, "ends"), (3, "ends"), (12, "dies"), (13, "dies")):
        site.work.enqueue(n, key)
    # Only renewed claims last this long.
    site.work.enqueue(20, "other", [f"sleep:{SHORT_LEASE + 0.2}"])
    site.wait_done([20])
    assert sorted(run.n for run in site.runs()) == [1, 11, 20]

    site.open("ends")
    site.wait_done([1, 3])
    worker.kill()
    site.worker()
    site.wait_done([13])
    assert {run.n for run in site.runs()} == {1, 3, 11, 13, 20}
    assert [run.attempt for run in site.runs(key="dies")] == [1, 1]


@pytest.mark.on("sqlite", "postgres")
def test_only_a_committed_send_replaces_another_and_its_receipt_says_so(site):
    site.deploy(key="key", debounce=0.1, keep_result=True)
    replaced = site.work.enqueue(1, "a")
    with ledger.connect(site.database) as db, site.app.transaction(db):
        last = site.work.enqueue(2, "a")
    with ledger.connect(site.database) as db:
        with site.app.transaction(db):
            site.work.enqueue(3, "a")
        db.rollback()
    site.burst()
    assert site.done() == [2]
    assert (replaced.status().state, last.status().state) == ("replaced", "done")
    with pytest.raises(TaskFailed):
        replaced.result()


@pytest.mark.on("postgres")
def test_a_send_that_commits_after_many_later_ones_still_runs(site):
    site.deploy(key="key", debounce=0)
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.work.enqueue(0, "a")
        site.script("for n in range(1, 100): scenario.work.enqueue(n, 'a')").wait()
        site.worker()
        site.wait_done([99])
    site.wait_done([0])


@pytest.mark.on("postgres")
def test_the_ticks_of_a_slow_task_do_not_pile_up(site):
    site.deploy(every=1, debounce=0)
    site.worker()
    # A tick may replace the slow call before it starts, so it is sent until one has.
    [slow] = until(lambda: site.work.enqueue(1, script=["wait:go"]) and site.runs(n=1))
    until(lambda: time.time() > slow.at + 4)
    opened_at = time.time()
    site.open("go")
    until(lambda: any(tick_of(run.id) > opened_at for run in site.runs(n=0)))
    later = [run for run in site.runs(n=0) if run.at > slow.at]
    assert min(run.at for run in later) >= opened_at
    assert sum(tick_of(run.id) < opened_at for run in later) <= 2
