import time
from contextlib import suppress

import pytest

from postroad import TaskFailed
from tests.support import ledger
from tests.support.background import suspended
from tests.support.scenario import Changed
from tests.support.waiting import SHORT_LEASE, TIMEOUT, until


@pytest.mark.smoke
def test_a_result_is_stored_before_the_ack_and_its_message_then_never_runs_again(site):
    site.use_store()
    site.deploy(keep_result=True, lease=2)
    site.crash_at("after an end is stored")
    stored = site.work.enqueue(1)
    worker = site.worker(may_crash=True)
    stored.result(TIMEOUT)
    status = stored.status()
    until(lambda: len(worker.consumers) == 2)

    site.crash_at("before an end is stored")
    lost = site.work.enqueue(2)
    assert [lost.result(TIMEOUT)] == site.last_runs([2])
    assert worker.stop() == 0
    site.burst()
    assert site.crashes_left() == []
    assert sorted(site.done()) == [1, 2, 2]
    assert stored.status() == status


def test_a_worker_that_lost_its_lease_is_not_running_and_cannot_overwrite_its_successor(site, rig):
    site.use_store()
    site.deploy(keep_result=True, attempts=1)
    # When the first worker wakes, its successor has finished one of these, and runs the others.
    finished = site.work.enqueue(1, script=["hang_first:thaw"])
    running = site.work.enqueue(2, script=["hang_first:thaw", "wait_again:go"])
    failing = site.work.enqueue(3, script=["hang_first:thaw", "wait_again:go", "fail_until:go"])
    receipts = finished, running, failing
    frozen = site.worker(lease=SHORT_LEASE)
    site.wait_started(3)
    assert [each.status().state for each in receipts] == ["running"] * 3
    with rig.safe_to_freeze(), site.store_at_rest():
        frozen.freeze()
    lease_ends = time.monotonic() + SHORT_LEASE + 0.1
    until(lambda: time.monotonic() > lease_ends)
    assert [each.status().state for each in receipts] == ["waiting"] * 3

    site.worker()
    site.wait_started(6)
    finished.result(TIMEOUT)
    before = [each.status() for each in receipts]
    site.open("thaw")
    frozen.thaw()
    until(lambda: all(run.ended for run in site.runs(pid=frozen.consumers[0])))
    assert frozen.stop() == 0
    assert [each.status() for each in receipts] == before
    site.open("go")
    assert [each.result(TIMEOUT) for each in receipts] == site.last_runs([1, 2, 3])
    assert len(site.runs()) == 6


def test_sends_cancels_and_signals_count_if_and_only_if_their_transaction_commits(site):
    site.use_store(transactional=True)
    site.deploy(keep_result=True, flow={})
    kept, cancelled = site.work.enqueue(1), site.work.enqueue(2)
    signalled, stopped = site.flow.enqueue(100, ["signal"]), site.flow.enqueue(200, ["signal"])
    with suppress(KeyError), ledger.connect(site.database) as db, site.app.transaction(db):
        never_sent = [site.work.enqueue(3), site.flow.enqueue(300, ["step"])]
        assert kept.cancel().state == "cancelled"
        raise KeyError
    with ledger.connect(site.database) as db, site.app.transaction(db):
        sent = site.work.enqueue(4)
        sent_and_cancelled = site.work.enqueue(5)
        sent_and_signalled = site.flow.enqueue(400, ["signal"])
        cancelled.cancel()
        sent_and_cancelled.cancel()
        sent_and_signalled.signal(Changed(7))
        assert [each.status().state for each in (sent, cancelled)] == ["unknown", "waiting"]
    assert [each.status().state for each in never_sent] == ["unknown", "unknown"]

    worker = site.worker()
    assert [kept.result(TIMEOUT), sent.result(TIMEOUT)] == site.last_runs([1, 4])
    assert sent_and_signalled.result(TIMEOUT) == [7]
    for each in (signalled, stopped):
        suspended(each)
    with suppress(KeyError), ledger.connect(site.database) as db, site.app.transaction(db):
        signalled.cancel()
        signalled.signal(Changed(8))
        stopped.signal(Changed(8))
        raise KeyError
    with ledger.connect(site.database) as db, site.app.transaction(db):
        signalled.signal(Changed(9))
        stopped.cancel()
    assert signalled.result(TIMEOUT) == [9]
    for each in (stopped, cancelled, sent_and_cancelled):
        with pytest.raises(TaskFailed, match="was cancelled"):
            each.result(TIMEOUT)
    assert worker.stop() == 0
    assert sorted(run.n for run in site.runs()) == [-200, 1, 4]
