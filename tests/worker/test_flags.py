"""`--threads`, `--max-messages`, `--max-memory` and `--except`."""

import re
from collections import Counter

import pytest

from tests.support.cli import call_cli
from tests.support.ports import free_port
from tests.support.processes import is_alive
from tests.support.waiting import until
from tests.support.web import Client

pytestmark = pytest.mark.on("sqlite")

HAS_A_CONNECTION_FOR_EACH_THREAD = """
    import threading

    @app.middleware
    def connect(message):
        print(f"thread {threading.get_ident()}\\n", end="")
        yield
"""


def most_at_once(runs):
    return max(sum(other.at <= run.at < other.ended for other in runs) for run in runs)


def test_threads_bound_the_sync_calls_of_all_queues(site):
    site.deploy(tasks={f"task{n}": {} for n in range(15)})
    with site.app.batch():
        for task in site.tasks.values():
            for n in range(10):
                task.enqueue(n, script=["sleep:0.05"])
    worker = site.extended_worker(HAS_A_CONNECTION_FOR_EACH_THREAD, "--burst", "--threads=4")
    assert worker.wait() == 0
    assert (len(site.done()), most_at_once(site.runs())) == (150, 4)
    assert len(set(re.findall(r"thread (\d+)", worker.log))) == 4


def test_queues_take_turns_at_the_threads(site):
    site.deploy(tasks={"mail": {}})
    with site.app.batch():
        for n in range(60):
            site.work.enqueue(n, script=["sleep:0.02"])
        for n in range(10):
            site.tasks["mail"].enqueue(n, script=["sleep:0.02"])
    site.burst("--threads=1")
    assert [run.queue for run in site.runs()[:40]].count("shop.mail") == 10


def test_waiting_for_a_thread_is_no_timeout_and_holds_up_no_async_or_isolated_call(site):
    tasks = {"short": {"timeout": 0.5}, "async": {"kind": "async"}, "child": {"isolate": True}}
    site.deploy(tasks=tasks)
    site.work.enqueue(0, script=["wait:go"])
    site.worker("--threads=1")
    site.wait_started()
    for n, task in enumerate(site.tasks.values(), 1):
        task.enqueue(n, script=["sleep:1"] if n > 1 else [])
    site.wait_done([2, 3])
    assert not site.runs(n=1)
    site.open("go")
    site.wait_done([0, 1], attempt=1)


@pytest.mark.parametrize("flags", [["--max-messages=2"], ["--max-memory=200M"]])
def test_a_process_at_its_limit_finishes_its_calls_beside_its_successor(site, kind, flags):
    site.deploy(kind=kind)
    site.work.enqueue(1, script=["wait:go"])
    worker = site.worker("--grace=0.1", *flags)
    site.wait_started()
    site.work.enqueue(2, script=["allocate:200"])
    until(lambda: "no longer taking" in worker.log)
    old, new = worker.consumers
    site.work.enqueue(3, script=["sleep:1.5"])
    site.wait_done([3], pid=new)
    site.open("go")
    until(lambda: not is_alive(old))
    assert [(run.pid, run.ok) for run in site.runs(n=1)] == [(old, True)]
    assert flags[0].partition("=")[0] in worker.log


def test_a_burst_with_several_processes_outlasts_their_replacement(site):
    site.deploy(key="key", concurrency=2)
    with site.app.batch():
        for n in range(30):
            site.work.enqueue(n, key=f"k{n % 3}", script=["sleep:0.05"])
    worker = site.burst("--max-messages=10", "--processes=2")
    assert sorted(site.done()) == list(range(30))
    site.assert_key_order()
    assert len(worker.consumers) > 2
    assert "ended with" not in worker.log


def test_a_process_with_a_memory_limit_that_is_too_low_still_works(site):
    for n in range(3):
        site.work.enqueue(n)
    worker = site.burst("--max-memory=1K")
    assert sorted(site.done()) == [0, 1, 2]
    assert len(worker.consumers) <= 4


def test_metrics_stay_healthy_and_count_on_through_replacements(site):
    port = free_port()
    worker, client = site.worker("--max-messages=2", f"--metrics={port}"), Client(port)
    until(lambda: client.get("/healthz").status == 200)
    statuses = set()

    def has_ended(pid):
        statuses.add(client.get("/healthz").status)
        return not is_alive(pid)

    for replaced in range(2):
        site.work.enqueue(1)
        site.work.enqueue(2)
        until(lambda replaced=replaced: has_ended(worker.consumers[replaced]))
    assert statuses == {200}
    counter = 'postroad_messages_total{outcome="ok",queue="shop.work"} 4.0'
    until(lambda: counter in client.get("/metrics").text)


@pytest.mark.parametrize(
    ("flag", "step"), [("--max-messages=3", "sleep:0"), ("--max-memory=250M", "allocate:80")]
)
def test_a_child_at_its_limit_is_replaced_and_its_worker_is_not(site, flag, step):
    site.deploy(isolate=True, concurrency=1)
    for n in range(7):
        site.work.enqueue(n, script=[step])
    worker = site.burst(flag)
    assert site.done(attempt=1, redelivered=False) == list(range(7))
    calls = Counter(run.pid for run in site.runs())
    assert list(calls.values()) == [3, 3, 1]
    assert not any(map(is_alive, calls))
    assert len(worker.consumers) == 1


@pytest.mark.parametrize(
    ("flag", "told"),
    [
        ("--threads=0", "--threads"),
        ("--threads=many", "--threads"),
        ("--max-messages=0", "--max-messages"),
        *[
            (f"--max-memory={size}", f"--max-memory {size!r} is not a size")
            for size in ["500", "0M", "-1G", "lots", "", "5\N{KELVIN SIGN}", "9" * 400 + "G"]
        ],
    ],
    ids=range(10),
)
def test_a_bad_value_is_refused(flag, told):
    done = call_cli("worker", "shop:app", flag)
    assert (done.returncode, told in done.stderr) == (2, True)


def test_except_leaves_queues_out_also_of_those_that_only_names(site):
    site.deploy(tasks={"mail.send": {}, "mail.bulk": {}, "mail.big": {"isolate": True}})
    for n, task in enumerate([site.work, *site.tasks.values()]):
        task.enqueue(n)
    site.burst("--only=*.mail.*", "--except=*.bulk", "--except=*.big")
    assert site.done() == [1]
    site.burst("--except=*.bulk")
    assert sorted(site.done()) == [0, 1, 3]


@pytest.mark.parametrize(
    ("glob", "told"), [("mail.*", "matches none of the queues"), ("*", "leaves no queue")]
)
def test_except_must_match_some_queues_but_not_all(site, glob, told):
    worker = site.worker("--except", glob, wait=False)
    assert (worker.wait(), told in worker.log) == (2, True)
