"""`isolate=True`: the life of the child processes."""

import os
import signal

import psutil
import pytest

from tests.support.ports import free_port
from tests.support.processes import ROOT, is_alive
from tests.support.waiting import until
from tests.support.web import Client
from tests.worker import late_timeouts

pytestmark = pytest.mark.on("sqlite")

PROGRAMS = ["program", "program:detached"]


def programs_of(site, count=2):
    until(lambda: len(site.records("program")) >= count)
    return [record["program"] for record in site.records("program")]


def end_leases(rig):
    rig.query("UPDATE postroad_messages SET due = 1 WHERE state = 1")


def test_children_are_reused_and_never_more_than_the_concurrency(site, kind):
    site.deploy(kind=kind, isolate=True, concurrency=2)
    for n in range(40):
        site.work.enqueue(n, script=["wait:go"])
    worker = site.worker()
    children = {run.pid for run in site.wait_started(2)}
    site.open("go")
    site.wait_done(range(40))
    assert len(children) == 2
    assert {run.pid for run in site.runs()} == children
    assert {child.pid for child in psutil.Process(worker.consumers[0]).children()} == children
    assert worker.stop() == 0
    assert not any(map(is_alive, children))


def test_a_timeout_ends_the_child_and_its_programs_before_the_retry(site, kind):
    site.deploy(kind=kind, isolate=True, timeout=2, min_backoff=0.001)
    site.work.enqueue(1, script=["check_programs", "done_after:1", *PROGRAMS, "hold_gil:600"])
    worker = late_timeouts.burst(site, "--grace", "10m", programs=2)
    assert [(run.attempt, run.ok) for run in site.runs()] == [(1, False), (2, True)]
    assert len(programs_of(site)) == 2
    assert "ran past its timeout of 2 s" in worker.log
    assert len(worker.consumers) == 1


def test_a_call_that_ends_just_after_its_timeout_either_succeeds_or_leaves_no_program(site):
    site.deploy(isolate=True, timeout=0.3, attempts=1, concurrency=1)
    for n in range(5):
        site.work.enqueue(n, script=["program", "block:0.3"])
    late_timeouts.burst(site, programs=1)
    timed_out = {letter["id"] for letter in site.dead()}
    programs = {record["id"]: record["program"] for record in site.records("program")}
    assert len(programs) == 5
    assert not any(is_alive(programs[message]) for message in timed_out)


def test_starting_a_child_does_not_count_against_the_timeout_or_lose_the_lease(site):
    site.deploy(isolate=True, timeout=4, lease=4, attempts=1)
    site.work.enqueue(1)
    code = "import sys\nif sys.argv[0].endswith('child.py'): time.sleep(4.5)"
    assert site.extended_worker(code, "--burst").wait() == 0
    assert [(run.ok, run.redelivered) for run in site.runs()] == [(True, False)]


def test_a_lost_lease_ends_the_child_and_its_programs(site, rig):
    site.deploy(isolate=True, lease=6)
    site.work.enqueue(1, script=[*PROGRAMS, "hang_first"])
    first = site.worker("--grace", "10m")
    doomed = [*programs_of(site), site.runs()[0].pid]
    with rig.safe_to_freeze():
        first.freeze()
    end_leases(rig)
    site.worker()
    site.wait_done([1])
    first.thaw()
    until(lambda: not any(map(is_alive, doomed)))
    assert [run.attempt for run in site.runs()] == [1, 1]
    assert is_alive(first.consumers[0])


def test_a_stop_lets_short_calls_finish_and_ends_the_others_at_no_cost(site, kind):
    site.deploy(kind=kind, isolate=True)
    site.work.enqueue(1, script=["wait:stopping"])
    site.work.enqueue(2, script=[*PROGRAMS, "hang:never"])
    worker = site.worker("--grace", "10m")
    doomed = programs_of(site) + [run.pid for run in site.wait_started(2)]
    worker.send_to_group(signal.SIGTERM)
    until(lambda: "no longer taking" in worker.log and "Stopping" in worker.log)
    site.open("stopping")
    until(lambda: len(site.crash_counts()) == 1)
    worker.send(signal.SIGINT)  # This cuts the grace to a second.
    assert worker.wait() == 0
    assert not any(map(is_alive, doomed))
    assert site.done() == [1]
    assert site.crash_counts() == [0]


@pytest.mark.parametrize(
    ("step", "how"), [("die:0", "exit code 0"), ("segfault", "signal 11 (Segmentation fault)")]
)
def test_a_childs_death_is_one_failed_attempt_of_its_message_alone(site, step, how):
    site.deploy(isolate=True, attempts=2, recover=True)
    site.work.enqueue(1, script=["wait:go"])
    site.work.enqueue(2, script=["check_programs", *PROGRAMS, step])
    worker = site.worker()
    (letter,) = until(site.dead)
    site.open("go")
    site.wait_done([1])
    assert letter["error"] == f"ChildDied: the process that ran this call died, with {how}"
    assert [(run.attempt, run.error) for run in site.runs(n=2)] == [(1, None), (2, None)]
    assert [(r["id"], r["error"][:9]) for r in site.records("recover")] == [
        (letter["id"], "ChildDied")
    ]
    assert len(site.runs(n=1)) == len(worker.consumers) == 1


def test_a_child_that_dies_while_idle_costs_no_attempt(site):
    site.deploy(isolate=True, attempts=1)
    site.work.enqueue(1)
    site.worker()
    until(lambda: site.done() and site.stats().unacked == 0)
    child = site.runs()[0].pid
    os.kill(child, signal.SIGKILL)
    until(lambda: not is_alive(child) and psutil.Process(child).num_threads() == 1)
    site.work.enqueue(2)
    site.wait_done([2], attempt=1)


@pytest.mark.parametrize(
    ("victim", "step"),
    [("worker", "hold_gil:600"), ("supervisor", "hold_gil:600"), ("both", "hang:never")],
)
def test_sigkill_leaves_no_child_and_no_program(site, victim, step):
    site.deploy(isolate=True)
    site.work.enqueue(1, script=["program", step])
    worker = site.worker("--grace", "10m")
    doomed = [*programs_of(site, 1), site.runs()[0].pid, worker.consumers[0]]
    if victim != "worker":
        worker.send(signal.SIGKILL)
    if victim != "supervisor":
        os.kill(worker.consumers[0], signal.SIGKILL)
    until(lambda: not any(map(is_alive, doomed)), 20)


CHILDREN_FAIL_UNTIL_MENDED = """
    import psutil

    @app.lifespan
    def fail():
        is_child = psutil.Process().cmdline()[-1].endswith("child")
        if is_child and not (scenario.folder / "gate-mended").exists():
            raise OSError("the port is taken")
        yield
"""


def test_a_child_that_cannot_start_is_reported_and_costs_no_attempt(site):
    site.deploy(isolate=True, attempts=1, tasks={"mail": {}})
    port = free_port()
    site.work.enqueue(1)
    worker = site.extended_worker(CHILDREN_FAIL_UNTIL_MENDED, f"--metrics={port}")
    until(lambda: "A child process for shop.work cannot start" in worker.log)
    assert "OSError: the port is taken" in worker.log
    assert "RuntimeError" not in worker.log
    until(lambda: "shop.work cannot start" in Client(port).get("/healthz").text)
    site.tasks["mail"].enqueue(2)
    site.wait_done([2])
    site.open("mended")
    site.wait_done([1], attempt=1)
    until(lambda: Client(port).get("/healthz").status == 200)


def test_a_stop_does_not_wait_for_a_child_that_cannot_start(site):
    site.deploy(isolate=True)
    site.work.enqueue(1)
    worker = site.extended_worker(CHILDREN_FAIL_UNTIL_MENDED, "--grace", "10m")
    until(lambda: "cannot start" in worker.log)
    assert worker.stop() == 0
    assert (site.runs(), site.stats().ready) == ([], 1)


def test_a_child_starts_in_the_directory_in_which_its_worker_did(site):
    site.deploy(isolate=True)
    site.work.enqueue(1)
    code = "print('loaded in', os.getcwd())\nos.chdir('tests')"
    worker = site.extended_worker(code)
    until(lambda: site.done() or "cannot start" in worker.log)
    assert worker.log.count(f"loaded in {ROOT}\n") == 2


HOST = """
async def main():
    async with app.running():
        while not (scenario.folder / "gate-stop").exists():
            await asyncio.sleep(0.02)
asyncio.run(main())
"""


def test_running_has_children_too(site, kind):
    site.deploy(kind=kind, isolate=True)
    site.work.enqueue(1, script=["done_after:1", "die:1"])
    host = site.script(HOST)
    site.wait_done([1])
    site.open("stop")
    assert host.wait() == 0
    children = {run.pid for run in site.runs()}
    assert len(children - {host.pid}) == 2
    assert not any(map(is_alive, children))


def test_running_refuses_an_app_that_a_child_cannot_import(site):
    declare = "app = App('shop', broker=scenario._database)\n@app.task(isolate=True)\ndef f(): ..."
    host = site.script(declare + HOST)
    assert host.wait() == 1
    assert "shop.f has isolate=True, but a child process cannot import its app" in host.log


def test_the_kit_runs_an_isolated_handler_in_the_tests_process(postroad_kit, app):
    pids = []

    @app.task(isolate=True)
    def work():
        pids.append(os.getpid())

    work.enqueue()
    postroad_kit.drain()
    assert pids == [os.getpid()]


def test_a_child_does_not_outlive_its_program_when_the_worker_is_killed(site, rig):
    site.deploy(isolate=True, lease="1h", concurrency=4)
    for n in range(4):
        site.work.enqueue(n, script=["run_program"])
    worker = site.worker()
    doomed = programs_of(site, 4) + [run.pid for run in site.runs()]
    os.kill(worker.consumers[0], signal.SIGKILL)
    until(lambda: not any(map(is_alive, doomed)))
    end_leases(rig)
    site.wait_done(range(4))
    assert site.records("program failed") == []


@pytest.mark.parametrize("isolate", [False, True])
def test_ctrl_c_costs_no_attempt_though_it_ends_a_handlers_program(site, isolate):
    site.deploy(isolate=isolate, attempts=1)
    site.work.enqueue(1, script=["run_program"])
    worker = site.worker()
    programs_of(site, 1)
    worker.send_to_group(signal.SIGINT)
    assert worker.wait() == 0
    assert len(site.records("program failed")) == 1
    site.burst()
    assert [(run.attempt, run.ok) for run in site.runs()] == [(1, False), (1, True)]
