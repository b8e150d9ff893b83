import os
import signal

import pytest

from tests.support.scenario import Changed, Removed
from tests.support.waiting import SHORT_LEASE, until


def test_keys_keep_their_order_across_workers_and_retries(site, kind):
    site.deploy(kind=kind, key="key")
    site.worker("--processes", "3")
    with site.app.batch():
        for n in range(300):
            script = ["sleep:0.003", "fail:1"] if n % 7 == 0 else [f"sleep:0.00{n % 4}"]
            site.work.enqueue(n, key=f"k{n % 12}", script=script)
    site.wait_done(range(300))
    site.assert_key_order()


def test_different_keys_run_side_by_side(site):
    site.deploy(key="key")
    for n in range(8):
        site.work.enqueue(n, key=f"k{n}", script=["wait:never"])
    site.worker()
    assert not any(run.ended for run in site.wait_started(8))


def test_a_failing_message_holds_back_its_own_key_alone(site):
    site.deploy(key="key", attempts=None)
    site.work.enqueue(0, key="stuck", script=["fail_until:fixed"])
    site.work.enqueue(1, key="stuck")
    for n in range(2, 30):
        site.work.enqueue(n, key=f"k{n}")
    site.worker()
    site.wait_done(range(2, 30))
    site.wait_started(3, n=0)
    assert site.runs(n=1) == []
    site.open("fixed")
    site.wait_done([0, 1])
    site.assert_key_order()


def test_a_dead_letter_frees_its_key(site):
    site.deploy(key="key", attempts=2)
    site.work.enqueue(1, key="k", script=["fail:9"])
    site.work.enqueue(2, key="k")
    site.worker()
    site.wait_done([2])
    assert [run.n for run in site.runs()] == [1, 1, 2]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_nothing_is_skipped_when_the_worker_restarts_at_a_failing_message(site, ending):
    site.deploy(key="key", attempts=None, lease=2)
    for n in range(1, 6):
        site.work.enqueue(n, key="k", script=["fail_until:fixed"] if n == 2 else [])
    worker = site.worker()
    site.wait_started(2, n=2)
    getattr(worker, ending)()
    site.open("fixed")
    site.worker()
    site.wait_done(range(1, 6))
    assert list(dict.fromkeys(site.done())) == [1, 2, 3, 4, 5]
    site.assert_key_order()


@pytest.mark.smoke
def test_order_holds_when_workers_are_killed_inside_handlers(site):
    site.deploy(key="key", lease=SHORT_LEASE)
    with site.app.batch():
        for n in range(200):
            gate = [f"wait:{n}"] if n in (40, 120) else []
            site.work.enqueue(n, key=f"k{n % 5}", script=["sleep:0.005", *gate])
    site.worker("--processes", "3")
    for n in (40, 120):
        os.kill(site.wait_started(n=n)[0].pid, signal.SIGKILL)
        site.wait_started(2, n=n)
        site.open(n)
    site.wait_done(range(200))
    site.assert_key_order()


def test_events_of_one_topic_share_one_order(site):
    site.deploy(groups={"strict": {}})
    site.app.publish(Changed(1, "k", ["fail:2"]))
    site.app.publish(Removed(2, "k"))
    site.worker()
    site.wait_done([1, 2])
    assert [run.name for run in site.runs(ok=True)] == ["thing.changed", "thing.removed"]
    site.assert_key_order()


def test_a_subscriber_may_opt_out_of_order(site):
    site.deploy(groups={"strict": {}, "loose": {"ordered": False}})
    site.app.publish(Changed(1, "k", ["wait:go"]))
    site.app.publish(Changed(2, "k"))
    site.worker()
    until(lambda: site.done(queue="shop.loose") == [2] and site.runs(queue="shop.strict"))
    assert site.runs(queue="shop.loose")[0].key == "k"
    assert site.runs(queue="shop.strict", n=2) == []
