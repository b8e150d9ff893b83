"""One bad call does not hurt the calls beside it."""

import pytest

from tests.support.ports import free_port
from tests.support.processes import is_alive
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import Client
from tests.worker import late_timeouts

pytestmark = pytest.mark.on("sqlite")


def test_a_long_job_outlives_ten_messages_that_kill_workers(site):
    site.deploy(lease=1, tasks={"long": {"lease": 1}})
    site.tasks["long"].enqueue(0, script=["wait:go"])
    site.set_crashes(6)  # This skips the first three killers.
    site.worker()
    for n in range(1, 8):
        until(lambda: site.runs(n=0) and is_alive(site.runs(n=0)[-1].pid))
        site.work.enqueue(n, script=["die:1"])
        until(lambda n=n: site.stats().dead == n)
    site.open("go")
    site.wait_done([0], attempt=1)
    assert len(site.runs(n=0)) <= 5


def test_innocent_suspects_survive_one_that_kills_the_whole_process_group(site):
    site.deploy(lease=1)
    site.work.enqueue(0, script=["kill_group"])
    for n in (1, 2):
        site.work.enqueue(n, script=["sleep:0.2"])
    site.set_crashes(7)  # Each then has a head start of 16 s, in which its child must start too.
    while len(site.crash_counts()) > 1:
        worker = site.worker(wait=False)
        until(lambda worker=worker: not worker.is_running())
        assert site.dead() == []
    assert sorted(site.done()) == [1, 2]
    site.set_crashes(19)
    site.burst()
    assert [letter["payload"]["n"] for letter in site.dead()] == [0]


def test_a_stuck_suspect_costs_only_its_child_and_an_attempt(site, kind):
    site.deploy(kind=kind, timeout=1, min_backoff=0.001)
    site.work.enqueue(1, script=["check_programs", "done_after:1", "program", "hang:never"])
    site.set_crashes(2)
    worker = late_timeouts.burst(site, "--grace", "0.5", programs=1)
    assert [(run.attempt, run.ok) for run in site.runs()] == [(1, False), (2, True)]
    assert len(worker.consumers) == 1


@pytest.mark.parametrize("stuck_kind", ["sync", "async"])
def test_a_stuck_call_stops_no_queue_and_restarts_no_healthy_call(site, stuck_kind):
    site.deploy(tasks={"stuck": {"timeout": 0.5, "kind": stuck_kind}})
    site.work.enqueue(1, script=["wait:go"])
    site.tasks["stuck"].enqueue(2, script=["done_after:1", "hang:never"])
    # The old process must exit within this margin, and a busy machine needs more than the usual.
    code = "from postroad.worker import worker\nworker._EXIT_MARGIN *= 3"
    worker = site.extended_worker(code, "--grace", "0.5")
    until(lambda: len(worker.consumers) == 2 and "no longer taking" in worker.log)
    site.work.enqueue(3, script=["sleep:2"])  # It ends well after another grace period.
    site.wait_done([3], pid=worker.consumers[1])
    assert len(site.runs(n=2)) == 1
    site.open("go")
    site.wait_done([1, 2])
    assert len(site.runs(n=1)) == 1
    assert not is_alive(worker.consumers[0])


@pytest.mark.parametrize("crashes", [0, 2], ids=["ordinary", "suspect"])
def test_a_call_that_blocks_the_loop_for_ever_costs_other_async_calls_no_attempt(site, crashes):
    site.deploy(kind="async", attempts=1, tasks={"stuck": {"timeout": 0.5}})
    site.work.enqueue(1, script=["wait:go"])
    site.set_crashes(crashes)
    site.worker("--grace", "0.5")
    site.wait_started()
    site.tasks["stuck"].enqueue(2, script=["done_after:1", "hang:never"])
    site.wait_started(n=2)
    site.open("go")
    site.wait_done([1, 2])
    assert len(site.runs(n=1)) == (1 if crashes else 2)
    assert site.dead() == []


def test_a_call_that_blocks_the_loop_is_named_and_times_out_no_other(site):
    site.deploy(kind="async", timeout=2, attempts=1, tasks={"blocker": {}})
    worker = site.worker()
    with site.app.batch():
        site.work.enqueue(1, script=["sleep:0.5", "sleep:0.1"])
        blocker = site.tasks["blocker"].enqueue(2, script=["sleep:0.2", "block:4"])
    until(lambda: site.done(n=2) and site.stats().unacked == 0)
    assert (site.done(n=1), site.dead()) == ([1], [])
    (line,) = [line for line in worker.log.splitlines() if "has blocked the event loop" in line]
    assert f"queue=shop.blocker id={blocker.id}" in line
    assert "scenario.py" in line


def test_a_subscriber_that_blocks_the_loop_is_told_from_another_of_the_same_event(site):
    site.deploy(kind="async", groups={"quick": {"timeout": 2, "attempts": 1}})
    code = """
        @app.on(Changed, group="blocker")
        async def blocker(event):
            await asyncio.sleep(0.2)
            time.sleep(3)
    """
    worker = site.extended_worker(code)
    until(lambda: worker.consumers)
    site.app.publish(Changed(1, script=["sleep:0.5", "sleep:0.1"]))
    until(lambda: site.runs() and site.stats("shop.quick").unacked == 0)
    assert (site.done(), site.dead("shop.quick")) == ([1], [])


def test_a_call_that_holds_the_gil_times_out_no_other(site):
    short = {"timeout": 2, "attempts": 1}
    tasks = {"sync": short, "async": short | {"kind": "async"}, "child": short | {"isolate": True}}
    site.deploy(tasks=tasks)
    worker = site.worker()
    site.tasks["child"].enqueue(0)
    site.work.enqueue(4, script=["wait:started", "sleep:0.1", "hold_gil:3"])
    site.wait_done([0])
    with site.app.batch():
        for n, task in enumerate(site.tasks.values(), 1):
            task.enqueue(n, script=["wait:started", "sleep:0.5"])
    site.wait_started(5)
    site.open("started")
    until(lambda: all(run.ended for run in site.runs()))
    assert worker.stop() == 0
    assert [site.stats(f"shop.{name}").dead for name in tasks] == [0, 0, 0]
    assert "stood still" in worker.log


def test_a_call_that_holds_the_gil_alone_still_times_out(site):
    site.deploy(timeout=0.5, attempts=1)
    site.work.enqueue(1, script=["hold_gil:1.5"])
    site.burst()
    assert [letter["error"][:12] for letter in site.dead()] == ["TimeoutError"]


BINDS_A_PORT = """
    import socket

    @app.lifespan
    def listen():
        with socket.create_server(("127.0.0.1", {port})):
            yield
"""


def test_suspects_run_in_the_worker_if_no_child_can_start(site, kind):
    site.deploy(kind=kind)
    for n in range(3):
        site.work.enqueue(n)
    site.set_crashes(2)
    port = free_port()
    worker = site.extended_worker(BINDS_A_PORT.format(port=free_port()), f"--metrics={port}")
    site.wait_done(range(3))
    assert {run.pid for run in site.runs()} == set(worker.consumers)
    until(lambda: Client(port).get("/healthz").status == 200, 10)


def test_a_long_suspect_does_not_slow_other_calls_if_no_child_can_start(site):
    site.deploy(concurrency=2)
    site.work.enqueue(0, script=["wait:never"])
    site.set_crashes(10)
    worker = site.extended_worker(BINDS_A_PORT.format(port=free_port()))
    site.wait_started()
    for n in range(1, 21):
        site.work.enqueue(n)
    site.wait_done(range(1, 21))
    assert worker.log.count("cannot start") <= 5


def test_a_stuck_process_is_replaced_though_its_successor_needs_its_port(site):
    site.deploy(timeout=0.5)
    site.work.enqueue(1, script=["done_after:1", "hang:never"])
    worker = site.extended_worker(BINDS_A_PORT.format(port=free_port()), "--grace", "0.5")
    site.wait_done([1])
    assert "Address already in use" in worker.log
    assert worker.stop() == 0
