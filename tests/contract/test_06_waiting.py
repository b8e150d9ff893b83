import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from tests.support.waiting import until


@pytest.mark.smoke
def test_a_delay_is_never_early_and_takes_no_slot(site):
    site.deploy(concurrency=1, prefetch=1)
    site.worker()
    sent_at = time.time()
    site.work.using(delay="400d").enqueue(0)
    site.work.using(delay=3).enqueue(1)
    site.work.using(at=datetime.now(UTC) + timedelta(seconds=1.5)).enqueue(2)
    site.work.using(at=datetime.now(UTC) - timedelta(days=1)).enqueue(3)
    site.work.enqueue(4)
    site.wait_done([1, 2, 3, 4])
    started = {run.n: run.at - sent_at for run in site.runs()}
    assert started[1] >= 3
    assert started[2] >= 1.5
    assert 0 not in started


def test_backoff_doubles_and_is_never_short(site):
    site.deploy(min_backoff=0.4, max_backoff=1)
    site.work.enqueue(1, script=["fail:3"])
    site.worker()
    site.wait_done([1])
    waits = [after.at - before.ended for before, after in pairwise(site.runs())]
    assert all(wait >= least for wait, least in zip(waits, [0.4, 0.8, 1], strict=True))


def test_a_backoff_takes_no_slot(site):
    site.deploy(concurrency=1, prefetch=1, min_backoff="1h", max_backoff="1h")
    site.work.enqueue(1, script=["fail:1"])
    site.work.enqueue(2)
    site.burst()
    assert [run.n for run in site.runs()] == [1, 2]


def test_a_retry_outlives_its_worker(site, rig):
    rig.prepare_delays()  # A worker that stops has only a few seconds to store the retry.
    site.work.enqueue(1, script=["retry:4"])
    worker = site.worker()
    site.wait_started()
    assert worker.stop() == 0
    site.worker()
    site.wait_done([1])
    first, second = site.runs()
    assert second.attempt == 2
    assert second.at - first.ended >= 4


def test_a_burst_waits_for_near_delays_only(site):
    site.work.using(delay=2).enqueue(1)
    site.work.using(delay="1h").enqueue(2)
    site.burst()
    assert site.done() == [1]


@pytest.mark.needs(remote=True)
def test_a_delay_outlives_the_broker(site, rig):
    sent_at = time.time()
    site.work.using(delay=3).enqueue(1)
    with rig.crashed():
        pass
    site.worker()
    assert until(site.runs)[0].at - sent_at >= 3
