import signal

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import until


@pytest.mark.parametrize("options", [{}, {"key": "key"}], ids=["plain", "keyed"])
def test_short_handlers_finish_and_the_rest_is_redelivered_at_no_cost(site, kind, options):
    site.deploy(kind=kind, concurrency=2, prefetch=10, lease="10m", attempts=1, **options)
    site.work.enqueue(1, key="a", script=["wait:short"])
    site.work.enqueue(2, key="b", script=["wait:long"])
    worker = site.worker("--grace", "3s")
    site.wait_started(2)
    for n in range(3, 8):
        site.work.enqueue(n, key=f"k{n}")
    worker.send(signal.SIGTERM)
    until(lambda: "Stopping" in worker.log and "no longer taking" in worker.log)
    site.open("short")
    assert worker.wait() == 0
    assert site.done() == [1]

    site.open("long")
    site.burst()
    assert sorted(site.done()) == [1, 2, 3, 4, 5, 6, 7]
    assert {run.attempt for run in site.runs()} == {1}
    assert site.runs(n=2)[1].redelivered


@pytest.mark.smoke
def test_what_has_not_started_goes_back_while_the_rest_still_runs(site):
    site.deploy(concurrency=1, prefetch=10, lease="10m")
    site.work.enqueue(0, script=["wait:go"])
    for n in range(1, 6):
        site.work.enqueue(n)
    leaving = site.worker("--grace", "5m")
    site.wait_started()
    leaving.send(signal.SIGTERM)
    site.worker()
    site.wait_done(range(1, 6))
    assert leaving.is_running()
    site.open("go")
    assert leaving.wait() == 0
    assert len(site.runs()) == 6


def test_a_handler_deaf_to_the_stop_is_redelivered_once_its_process_is_gone(site, kind):
    site.deploy(kind=kind, lease="10m", attempts=1)
    site.work.enqueue(1, script=["hang:go"])
    leaving = site.worker("--grace", "0.2")
    (first,) = site.wait_started()
    site.worker()
    leaving.send(signal.SIGTERM)
    site.wait_started(2)
    until(lambda: not is_alive(first.pid))
    assert leaving.wait() == 0
    site.open("go")
    site.wait_done([1])
    assert [run.attempt for run in site.runs()] == [1, 1]


@pytest.mark.on("redis")
def test_a_store_that_delays_the_exit_does_not_let_a_deaf_handlers_retry_start(site):
    site.use_store(transactional=True)
    site.deploy(lease="10m", tasks={"kept": {"keep_result": True}})
    site.work.enqueue(1, script=["hang:go"])
    site.tasks["kept"].enqueue(2, script=["hang:go"])
    # A busy machine needs a longer margin. The wait for the store must still be the longer one.
    code = "from postroad.worker import worker\nworker.SETTLE_TIMEOUT, worker._EXIT_MARGIN = 9, 5"
    leaving = site.extended_worker(code, "--grace", "0.2")
    first, _ = site.wait_started(2)
    site.worker()
    with site.store_at_rest():
        leaving.send(signal.SIGTERM)
        site.wait_started(2, n=1)
        assert not is_alive(first.pid)
    assert leaving.wait() == 0


def test_many_stops_do_not_make_a_message_a_suspect(site):
    site.deploy(attempts=1)
    site.work.enqueue(1, script=["wait:go"])
    for stops in range(1, 5):
        worker = site.worker("--grace", "0")
        assert site.wait_started(stops)[-1].pid in worker.consumers
        assert worker.stop() == 0
    site.open("go")
    site.burst()
    assert site.done() == [1]


def test_messages_acked_on_receipt_are_not_lost_to_a_stop(site):
    site.deploy(ack="before", concurrency=1, prefetch=5)
    for n in range(5):
        site.work.enqueue(n, script=["wait:go"])
    worker = site.worker()
    site.wait_started()
    worker.send(signal.SIGTERM)
    until(lambda: "no longer taking" in worker.log)
    site.open("go")
    assert worker.wait() == 0
    site.burst()
    assert sorted(site.done()) == [0, 1, 2, 3, 4]
