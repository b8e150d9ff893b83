"""DBOS on PostgreSQL. Its steps go through a queue, or run in the workflow's own thread.

The process that starts a workflow also runs it, since only that process can wake the queue.
"""

import signal
import sys

from dbos import DBOS

from benchmarks.runner import SETTINGS, URL

IS_IDLE = SETTINGS.get("call") == "idle_chain"
POLL_INTERVAL = 0.005 if IS_IDLE else 0.1


@DBOS.workflow()
def queued_increment(n: int) -> int:
    return n + 1


@DBOS.step()
def increment(n: int) -> int:
    return n + 1


@DBOS.workflow()
def parallel(steps: int) -> int:
    return len([_result(each) for each in [_enqueue(n) for n in range(steps)]])


@DBOS.workflow()
def serial(steps: int) -> int:
    n = 0
    for _ in range(steps):
        n = _result(_enqueue(n)) if SETTINGS["queued"] else increment(n)
    return n


def _enqueue(n):
    handle = queue.enqueue(queued_increment, n)
    if IS_IDLE:
        DBOS.wake_queue(queue.name)
    return handle


def _result(handle):
    return handle.get_result(polling_interval_sec=POLL_INTERVAL)


def fan_out(steps):
    assert parallel(steps) == steps


def chains(total, steps):
    handles = [DBOS.start_workflow(serial, steps) for _ in range(total)]
    assert [_result(each) for each in handles] == [steps] * total


def idle_chain(steps):
    assert serial(steps) == steps


def drain():
    signal.pause()


if "drain" not in sys.argv:
    config = {"enable_otlp": False, "auto_upgrade": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": URL, **config})
    DBOS.launch()
    queue = DBOS.register_queue("steps", polling_interval_sec=POLL_INTERVAL)
