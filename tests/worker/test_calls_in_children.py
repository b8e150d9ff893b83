"""All that works in a handler works in a child process."""

import json
import signal
import time

import pytest

from postroad import use_tid
from tests.support import ledger
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite")

HOOKS = """
    import contextvars, logging
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    from postroad.worker.process import child_pool

    child_pool._STOP_TIMEOUT *= 30  # The child exports its last spans as it exits.
    provider = TracerProvider()
    exporter = export.ConsoleSpanExporter(formatter=lambda span: f"span {span.name}\\n")
    provider.add_span_processor(export.BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    opened_by = contextvars.ContextVar("opened_by")

    @app.lifespan
    async def resources():
        opened_by.set(os.getpid())
        yield
        print(f"closed in {os.getpid()}")

    @app.middleware
    async def around(message):
        print(f"printed in {os.getpid()} with the resources of {opened_by.get()}")
        yield
        logging.getLogger("shop").info("logged after %d", message.payload["n"])
"""

STARTS_CHILDREN_LATE = """
    import sys

    if sys.argv[0].endswith("child.py"):
        print("a child is loading")
        while not (scenario.folder / "gate-go").exists():
            time.sleep(0.02)
"""


def test_hooks_sends_logs_and_traces(site, kind):
    site.deploy(kind=kind, isolate=True, concurrency=1)
    with use_tid("flow"):
        receipt = site.work.enqueue(1, script=["enqueue"])
    worker = site.extended_worker(HOOKS, "--burst", "--log-format=json")
    assert worker.wait() == 0
    first, second = site.runs(ok=True)
    assert (first.id, first.tid, first.queue) == (receipt.id, "flow", "shop.work")
    assert (second.n, second.parent_id, second.tid) == (2, receipt.id, "flow")

    child, lines = first.pid, worker.log.splitlines()
    assert lines.count(f"printed in {child} with the resources of {child}") == 2
    assert f"closed in {child}" in lines
    assert (lines.count("span process shop.work"), lines.count("span send shop.work")) == (2, 1)
    (logged,) = [json.loads(line) for line in lines if "logged after 1" in line]
    assert (logged["pid"], logged["message_id"]) == (child, receipt.id)
    assert second.id in site.cli("trace", "flow", "--json").stdout


def test_retry_reject_and_recover(site, kind):
    site.deploy(kind=kind, isolate=True, concurrency=1, attempts=2, recover=True)
    site.work.enqueue(1, script=["retry:1"])
    site.work.enqueue(2, script=["reject:no card"])
    site.work.enqueue(3, script=["fail:9"])
    site.send_raw(b"not json")
    site.burst()
    first, second = site.runs(n=1)
    assert (second.ok, second.at - first.at >= 1) == (True, True)
    letters = {letter["error"]: letter for letter in site.dead()}
    assert letters["Reject: no card"]["attempts"] == 1
    assert "scenario.py" in letters["ValueError: attempt 2 of 3 fails"]["traceback"]
    recovered = [record["error"] for record in site.records("recover")]
    assert len(recovered) == len(letters) == 3
    assert {"Reject('no card')", "ValueError('attempt 2 of 3 fails')"} < set(recovered)


@pytest.mark.parametrize("is_suspect", [False, True], ids=["isolated", "suspect"])
def test_a_transaction_with_once_commits_once_though_its_child_dies(site, kind, is_suspect):
    site.use_store(transactional=True)
    site.deploy(kind=kind, isolate=not is_suspect, once="n", concurrency=1)
    site.work.enqueue(1, script=["transaction", "die:1"])
    site.work.enqueue(1, script=["transaction", "die:1"])
    site.set_crashes(2 if is_suspect else 0)
    site.burst()
    assert (ledger.rows(site.database), site.dead()) == ([1], [])


def test_failures_in_children_open_the_breaker(site):
    site.deploy(isolate=True, concurrency=1, breaker=[2, 600])
    for n, step in enumerate(["fail:9", "die:1", "fail:9", "fail:9"]):
        site.work.enqueue(n, script=[step])
    worker = site.worker()
    until(lambda: "The breaker of shop.work is open" in worker.log)
    assert worker.stop() == 0
    assert len(site.runs()) == 2


@pytest.mark.parametrize("isolate", [True, False], ids=["for-a-child", "for-a-thread"])
def test_calls_that_waited_do_not_start_faster_than_the_rate(site, isolate):
    site.deploy(isolate=isolate, rate="2/s", tasks={"hog": {}})
    for n in range(5):
        site.tasks["hog"].enqueue(n, script=["wait:go"])
    site.extended_worker(STARTS_CHILDREN_LATE, "--threads=5")
    site.wait_started(5)
    for n in range(5):
        site.work.enqueue(n)
    time.sleep(2.5)  # All five would have had their turn by now.
    site.open("go")
    starts = [run.at for run in site.wait_started(5, queue="shop.work")]
    assert starts[4] - starts[0] > 1


def test_a_call_that_waited_for_its_child_does_not_start_in_a_pause(site):
    site.deploy(isolate=True)
    site.work.enqueue(1)
    worker = site.extended_worker(STARTS_CHILDREN_LATE)
    until(lambda: "a child is loading" in worker.log)
    assert site.cli("pause", "shop.work").returncode == 0
    until(lambda: "is paused" in worker.log)
    site.open("go")
    until(lambda: site.stats().unacked == 0)
    assert site.runs() == []


def test_a_blob_is_fetched(site, kind, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    site.deploy(kind=kind, isolate=True, blobs=blobs.as_uri())
    site.work.enqueue(1, pad="x" * 3_000_000)
    assert any(path.stat().st_size > 3_000_000 for path in blobs.rglob("*"))
    site.burst()
    assert site.done() == [1]


@pytest.mark.parametrize("isolate", [True, False], ids=["isolated", "beside-a-suspect"])
def test_a_message_that_was_acked_before_never_runs_twice(site, isolate):
    site.deploy(isolate=isolate, ack="before", tasks={"long": {}})
    site.tasks["long"].enqueue(0, script=["wait:never"])
    site.set_crashes(0 if isolate else 10)
    site.worker()
    site.wait_started()
    site.work.enqueue(1, script=["die:1"])
    (letter,) = until(site.dead)
    assert "died, with exit code 1" in letter["error"]
    assert len(site.runs(n=1)) == 1


def test_a_stop_makes_dead_letters_of_messages_that_were_acked_before(site):
    site.deploy(isolate=True, ack="before", recover=True, concurrency=1, prefetch=3)
    ids = [site.work.enqueue(n, script=["hang:never"]).id for n in range(3)]
    worker = site.worker("--grace", "0.1")
    site.wait_started()
    worker.send(signal.SIGTERM)
    assert worker.wait() == 0
    assert sorted(letter["id"] for letter in site.dead()) == sorted(ids)
    assert len(site.runs()) == 1
