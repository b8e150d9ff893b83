import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from postroad import TaskFailed, results
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.background import suspended
from tests.support.scenario import Changed
from tests.support.waiting import SHORT_LEASE, TIMEOUT, until

CRASHING = {"may_crash": True, "shorten": ["FOLLOW_UP_TIMEOUT"]}


@pytest.fixture
def site(site):
    site.use_store()
    site.deploy(lease=2, flow={"lease": 2})
    return site


def assert_one_id_for_each_step(site):
    steps = {(run.n, run.id) for run in site.runs()}
    assert len(steps) == len(dict(steps)) == len({id for _, id in steps})


@pytest.mark.smoke
def test_a_workflow_goes_on_whichever_two_writes_a_crash_falls_between(site):
    site.crash_at(
        "before a step is sent",
        "after a step is sent",
        "after an end is stored",
        "before a workflow is woken",
    )
    receipt = site.flow.enqueue(100, ["fan:3", "step"])
    site.worker(**CRASHING)
    assert receipt.result(TIMEOUT) == site.last_runs(range(100, 104))
    assert site.crashes_left() == []
    assert_one_id_for_each_step(site)


def test_a_kill_during_a_fan_out_a_chain_a_timer_a_signal_and_a_cancel(site):
    site.deploy(flow={})
    worker = site.worker(lease=SHORT_LEASE, flow={"lease": SHORT_LEASE})
    signalled = site.flow.enqueue(100, ["signal", "step"])
    cancelled = site.flow.enqueue(200, ["step:wait:never"])
    chain = site.flow.enqueue(300, ["step", "step:wait:go", "step"])
    site.wait_started(n=200)
    site.wait_started(n=301)
    fan_out = site.flow.enqueue(400, ["fan:30 sleep:0.3"])
    site.wait_done([400])
    sent_at = time.time()
    timer = site.flow.enqueue(500, ["sleep:3", "step"])
    for each in (signalled, cancelled, timer):
        suspended(each)
    worker.kill()

    # These senders die once their change is stored, and before they can wake the workflow.
    for receipt, call in ((signalled, "signal(Changed(7))"), (cancelled, "cancel()")):
        site.crash_at("after a record is stored")
        sender = site.script(f"scenario.flow.receipt({receipt.id!r}).{call}", **CRASHING)
        assert sender.wait() == -signal.SIGKILL
    site.open("go")
    site.worker()
    assert fan_out.result(TIMEOUT) == site.last_runs(range(400, 430))
    assert chain.result(TIMEOUT) == site.last_runs([300, 301, 302])
    assert timer.result(TIMEOUT) == site.last_runs([500])
    assert signalled.result(TIMEOUT) == [7, *site.last_runs([100])]
    with pytest.raises(TaskFailed, match="was cancelled"):
        cancelled.result(TIMEOUT)
    assert site.runs(n=500)[0].at >= sent_at + 3
    assert [len(site.runs(n=n)) for n in (300, 301, 302, 500, 100, -200)] == [1, 2, 1, 1, 1, 1]
    step = site.work.receipt(site.runs(n=200)[0].id)
    until(lambda: step.status().state == "cancelled")
    assert_one_id_for_each_step(site)


@pytest.fixture
def store(backend, servers, tmp_path):
    """A store on another server than the broker."""
    with servers("postgres" if backend in ("redis", "rabbitmq") else "redis").rig(tmp_path) as rig:
        yield rig


def test_workflows_and_waits_outlast_a_kill_of_the_store_and_then_of_the_broker(site, rig, store):
    site.store = store.url
    site.deploy(lease=2, keep_result=True, flow={"lease": 2})
    worker = site.worker(shorten=["FOLLOW_UP_TIMEOUT"])
    flow = site.flow.enqueue(100, ["fan:3 wait:store", "step:wait:broker", "signal", "step"])
    task = site.work.enqueue(1, script=["wait:store"])
    signalled = site.flow.enqueue(200, ["signal", "step"])
    with ThreadPoolExecutor() as pool:
        # This one wait spans the restarts of two servers.
        waiting = pool.submit(results, [flow, task, signalled], 3 * TIMEOUT)
        site.wait_started(4)
        suspended(signalled)
        with store.crashed():
            site.open("store")
            until(lambda: "will be tried again" in worker.log)
            until(lambda: all(run.ended for run in site.runs()))
        site.wait_started(n=103)
        if rig.features.remote:
            with rig.crashed():
                site.open("broker")
                signalled.signal(Changed(8))
        else:
            site.open("broker")
            signalled.signal(Changed(8))
        flow.signal(Changed(7))
        assert waiting.result() == [
            [*site.last_runs(range(100, 104)), 7, *site.last_runs([104])],
            *site.last_runs([1]),
            [8, *site.last_runs([200])],
        ]
    assert_one_id_for_each_step(site)
    assert len(worker.consumers) == 1


def stored_records(site):
    """How many records the store holds once it is pruned, or on Redis how many keys they take."""
    io_thread.run(site.app._registry.connections().store.prune())
    if site.database.startswith("redis"):
        with redis.Redis.from_url(site.database, protocol=2) as client:
            return len(client.keys("*records*"))
    table = "postroad_records" if site.database.startswith("sqlite") else "postroad.records"
    with ledger.connect(site.database) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_however_a_workflow_ends_it_leaves_nothing_behind_after_keep_result(site):
    brief = {"keep_result": 4, "once": "n", "once_for": 1}
    site.deploy(flow=brief, tasks={"kept": brief})
    site.worker()
    site.tasks["kept"].enqueue(0)  # A first send is slow, and results would expire meanwhile.
    outlasting = site.flow.enqueue(100, ["step", "signal"])
    scripts = [["fan:5", "publish", "sleep:0.01"], ["nest:step"], ["step:reject:no"]]
    cancelled = [site.flow.enqueue(200, ["nest:signal"]), site.flow.enqueue(300, ["step:wait:no"])]
    cancelled.append(site.flow.using(delay=1).enqueue(400, ["step"]))
    cancelled[-1].cancel()
    for n, script in enumerate(scripts, start=5):
        receipts = [site.flow.enqueue(n * 100, script) for _ in range(2)]
        receipts += [site.tasks["kept"].enqueue(n) for _ in range(2)]
        results(receipts, TIMEOUT)
    site.wait_started(n=300)
    suspended(cancelled[0])
    for each in cancelled:
        each.cancel()
    for each in cancelled:
        until(lambda each=each: each.status().state == "unknown")

    # The step of an open workflow has outlived `keep_result`.
    assert stored_records(site) > 0
    outlasting.signal(Changed(7))
    assert outlasting.result(TIMEOUT) == [site.runs(n=100)[0].run, 7]
    until(lambda: stored_records(site) == 0)
