"""Child processes and replaced processes, where the broker makes a difference."""

import os
import signal

import pytest

from tests.support.waiting import SHORT_LEASE, until


def test_an_isolated_handler_keeps_key_order_when_its_child_and_its_worker_are_killed(site):
    site.deploy(isolate=True, key="key", concurrency=2, lease=2)
    scripts = {2: ["done_after:1", "oom"], 5: ["wait:go"]}
    with site.app.batch():
        for n in range(10):
            site.work.enqueue(n, key=f"k{n % 2}", script=scripts.get(n, []))
    worker = site.worker()
    site.wait_started(n=5)
    site.wait_done([2])
    os.kill(worker.consumers[0], signal.SIGKILL)
    site.wait_started(2, n=5)
    site.open("go")
    site.wait_done(range(10))
    site.assert_key_order()
    assert {run.attempt for run in site.runs(n=5)} == {1}


def test_replacing_a_process_marks_no_message_and_keeps_key_order(site):
    site.deploy(key="key", concurrency=2, prefetch=8, lease=10)
    with site.app.batch():
        for n in range(24):
            site.work.enqueue(n, key=f"k{n % 4}", script=["sleep:0.1" if n < 12 else "wait:go"])
    worker = site.extended_worker(PRINTS_CRASH_COUNTS, "--max-messages=6")
    # The first process works on until its successor is ready, and could finish all by itself.
    until(lambda: len(worker.consumers) > 1)
    site.open("go")
    site.wait_done(range(24))
    assert worker.stop() == 0
    assert sorted(site.done(attempt=1)) == list(range(24))
    site.assert_key_order()
    assert worker.log.count("crashes: 0") == 24


PRINTS_CRASH_COUNTS = """
    @app.middleware
    def count(message):
        print(f"crashes: {message._delivery.crashes}")
        yield
"""


# The other brokers take a message back from a silent worker, even if no other worker wants it.
@pytest.mark.on("sqlite", "postgres", "redis")
@pytest.mark.parametrize("after", [[], ["sleep:1.5"]], ids=["at-its-end", "midway"])
def test_a_call_that_holds_the_gil_past_its_lease_runs_once_if_nobody_took_it(site, after):
    site.deploy(lease=SHORT_LEASE, attempts=2, once=True)
    site.work.enqueue(1, script=[f"hold_gil:{SHORT_LEASE + 1}", *after])
    site.worker()
    until(lambda: len(site.runs()) > 1 or (site.done() and site.stats().unacked == 0))
    assert [run.ok for run in site.runs()] == [True]
    assert site.stats().ready == 0


def test_a_long_suspect_holds_up_neither_other_suspects_nor_other_queues(site):
    site.deploy(lease=SHORT_LEASE, tasks={"mail": {"lease": SHORT_LEASE, "concurrency": 2}})
    mail = site.tasks["mail"]
    site.work.enqueue(100, script=["wait:go"])
    mail.enqueue(0, script=["wait:suspected"])
    worker = site.worker()
    for crashes in (1, 2):
        site.wait_started(crashes, n=100)
        os.kill(site.wait_started(crashes, n=0)[-1].pid, signal.SIGKILL)
    assert site.wait_started(3, n=100)[-1].pid not in worker.consumers
    site.open("suspected")
    with site.app.batch():
        for n in range(1, 21):
            mail.enqueue(n)
    site.wait_done(range(21))
    site.open("go")
    site.wait_done([100], attempt=1)
    assert len(site.runs(n=100)) == 3
