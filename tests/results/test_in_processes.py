"""What needs real worker processes: isolated calls, suspects, and a crash after a commit."""

import time

import pytest

from postroad import TaskFailed
from tests.support import ledger
from tests.support.background import ended, status_when
from tests.support.processes import is_alive
from tests.support.scenario import Changed
from tests.support.waiting import TIMEOUT, until

pytestmark = pytest.mark.on("sqlite")


def test_an_isolated_call_has_progress_and_a_result_and_a_cancel_ends_its_child(site, kind):
    site.deploy(kind=kind, keep_result=True, isolate=True, flow={})
    worker = site.worker()
    assert site.flow.enqueue(100, ["step", "fan:2"]).result(TIMEOUT) == site.last_runs(
        [100, 101, 102]
    )
    quick = site.work.enqueue(1, script=["progress:10"])
    assert [quick.result(TIMEOUT)] == site.last_runs([1])
    assert quick.status().progress.done == 10

    stubborn = site.work.enqueue(2, script=["program", "progress:3", "hang:never"])
    progress = status_when(stubborn, lambda status: status.progress).progress
    assert (progress.done, progress.total, progress.note) == (3, 10, "working")
    stubborn.cancel()
    assert ended(stubborn).state == "cancelled"
    (started,) = site.records("program")
    assert not any(map(is_alive, (started["pid"], started["program"])))
    assert (worker.stop(), len(worker.consumers), len(site.runs(n=2)), site.dead()) == (0, 1, 1, [])


def test_no_worker_is_replaced_for_a_call_that_ignores_its_cancellation(site):
    site.deploy(keep_result=True)
    worker = site.worker("--grace", "0.1")
    receipt = site.work.enqueue(1, script=["hang:go"])
    site.wait_started()
    receipt.cancel()
    would_be_stuck_at = time.monotonic() + 2
    until(lambda: time.monotonic() > would_be_stuck_at)
    assert receipt.status().state == "running"
    site.open("go")
    assert [receipt.result(TIMEOUT)] == site.last_runs([1])
    assert (len(worker.consumers), len(site.runs())) == (1, 1)


def test_a_workflow_that_is_a_suspect_sends_its_steps_from_a_child_process(site):
    site.deploy(flow={})
    receipt = site.flow.enqueue(100, ["publish", "signal", "fan:2", "step"])
    quick = site.flow.enqueue(200, ["signal"])
    for each in (receipt, quick):
        each.signal(Changed(7))
    site.set_crashes(2)
    worker = site.worker()
    assert receipt.result(TIMEOUT) == [7, *site.last_runs([100, 101, 102])]
    assert quick.result(TIMEOUT) == [7]
    in_worker = [(run["n"], run["pid"] in worker.consumers) for run in site.records("flow")]
    assert sorted(in_worker) == [(100, False), (100, True), (100, True), (200, False)]


def test_a_message_that_kills_every_worker_ends_dead_and_so_does_its_workflow(site):
    site.deploy(keep_result=True, flow={})
    receipts = [site.work.enqueue(1), site.flow.enqueue(100, [])]
    site.set_crashes(22)
    site.worker()
    for each in receipts:
        with pytest.raises(TaskFailed, match="22 workers died"):
            each.result(TIMEOUT)


def test_a_once_handler_that_committed_and_then_crashed_is_done(site):
    site.use_store(transactional=True)
    site.deploy(keep_result=True, once="n", lease=2)
    code = """
    @app.task(keep_result=True, once=True, lease=2)
    def silent() -> None:
        with ledger.connect(scenario._database) as db, app.transaction(db):
            ledger.add(db, 2)
        (scenario.folder / "gate-committed").touch()
        time.sleep(600)
    """

    @site.app.task(keep_result=True, once=True)
    def silent() -> None: ...

    valued = site.work.enqueue(1, script=["transaction", "wait:committed", "die_first"])
    without_value = silent.enqueue()
    site.extended_worker(code)
    assert without_value.result(TIMEOUT) is None
    for each in (valued, site.work.enqueue(1)):
        with pytest.raises(RuntimeError, match="is done, but its return value was not stored"):
            each.result(TIMEOUT)
        assert each.status().state == "done"
    assert ledger.rows(site.database) == [1, 2]
