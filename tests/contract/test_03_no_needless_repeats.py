import pytest

from tests.support.waiting import SHORT_LEASE, until


@pytest.mark.parametrize(
    ("kind", "step"),
    [("sync", "sleep:10"), ("async", "block:10"), ("sync", "spin:7")],
    ids=["long", "blocks-its-loop", "busy"],
)
def test_a_handler_far_longer_than_its_lease_starts_once(site, kind, step):
    site.deploy(kind=kind, lease=SHORT_LEASE)
    site.worker()
    site.worker()
    site.work.enqueue(1, script=[step])
    site.wait_done([1])
    site.burst()
    assert len(site.runs()) == 1


def test_prefetched_messages_are_kept_too(site):
    site.deploy(lease=SHORT_LEASE, concurrency=1, prefetch=2)
    site.work.enqueue(1, script=[f"sleep:{SHORT_LEASE + 2}"])
    site.work.enqueue(2)
    site.worker()
    site.wait_started()
    site.burst()
    site.wait_done([1, 2])
    assert [(run.n, run.redelivered) for run in site.runs() if run.n == 1] == [(1, False)]
    assert len(site.runs(n=2)) == 1


@pytest.mark.smoke
def test_a_suspended_worker_starts_nothing_more_cancels_and_cannot_settle(site, rig, kind):
    site.deploy(kind=kind, concurrency=2, prefetch=4)
    site.work.enqueue(1, script=["wait:go"])
    site.work.enqueue(2, script=["wait:go"])
    site.work.enqueue(3, script=["wait:go"])
    frozen = site.worker(lease=SHORT_LEASE)
    (old,) = {run.pid for run in site.wait_started(2)}
    with rig.safe_to_freeze():
        frozen.freeze()
    successor = site.worker(concurrency=3)
    site.wait_started(3, pid=successor.consumers[0])
    frozen.thaw()
    until(lambda: all(run.ended for run in site.runs(pid=old)))
    assert frozen.stop() == 0
    assert [run.ok for run in site.runs(pid=old)] == [False, False]

    # Had the frozen worker's outcomes counted, a message would be gone or waiting by now.
    assert site.stats().ready == 0
    site.open("go")
    site.wait_done([1, 2, 3])
    site.burst()
    assert len(site.runs()) == 5


@pytest.mark.needs(remote=True)
def test_a_worker_that_is_cut_off_cancels_what_it_runs(site, rig, kind):
    site.deploy(kind=kind, lease=2)
    site.work.enqueue(1, script=["wait:go"])
    site.worker(url=rig.proxied_url)
    site.wait_started()
    rig.proxy.black_hole(new_ones_too=True)
    until(lambda: site.runs()[0].error)
    site.open("go")
    site.worker()
    site.wait_done([1])
    assert [run.attempt for run in site.runs()] == [1, 1]


def test_an_attempt_that_times_out_ends_before_the_next_begins(site, kind):
    site.deploy(kind=kind, timeout=0.5, attempts=2)
    site.work.enqueue(1, script=["wait:never"])
    site.worker()
    (letter,) = until(site.dead)
    first, second = site.runs()
    assert first.ended <= second.at
    assert letter["error"] == "TimeoutError: the handler ran past its timeout of 0.5 s"


def test_a_handler_that_will_not_return_costs_its_process_and_one_attempt(site, rig, kind):
    rig.prepare_delays()  # A process that exits has only a few seconds to store the retry.
    site.deploy(kind=kind, timeout=0.5, lease=SHORT_LEASE)
    site.work.enqueue(1, script=["done_after:1", "hang:never"])
    worker = site.worker("--grace", "0.5")
    site.wait_done([1])
    stuck, retry = site.runs()
    assert (stuck.attempt, stuck.ended, retry.attempt) == (1, None, 2)
    assert retry.pid != stuck.pid
    assert worker.is_running()


def test_a_handler_stuck_in_its_last_attempt_is_given_up(site, rig):
    rig.prepare_delays()
    site.deploy(timeout=0.5, attempts=1, recover=True)
    site.work.enqueue(1, script=["hang:never"])
    site.worker("--grace", "0.5")
    (letter,) = until(site.dead)
    assert letter["attempts"] == len(site.runs()) == len(site.records("recover")) == 1
