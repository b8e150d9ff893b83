import time

import pytest

from tests.support.scenario import Changed
from tests.support.waiting import until


def test_a_queue_deleted_under_its_consumer_is_declared_again(site):
    def remove(queue):
        site.json("remove", queue, "--yes")
        until(lambda: f"The queue {queue} was deleted" in worker.log)

    site.deploy(groups={"a": {}})
    worker = site.worker()
    remove("shop.work")
    site.work.enqueue(1)
    # A worker that was still declaring its queues could recreate shop.a and miss the removal.
    site.wait_done([1])
    remove("shop.a")
    site.deploy()  # A publisher that does not declare the subscription itself.
    until(lambda: site.app.publish(Changed(2, "k")) and site.done(queue="shop.a"))


@pytest.mark.needs(remote=True)
@pytest.mark.smoke
def test_consuming_and_sending_resume_after_five_cuts_in_three_seconds(site, rig):
    site.deploy(url=rig.proxied_url, lease=3)
    worker = site.worker()
    for n in range(5):
        site.work.enqueue(n)
        rig.proxy.cut()
        time.sleep(0.6)  # The pace of the cuts, not a wait for anything.
    site.work.enqueue(5)
    site.wait_done(range(6))
    assert len(worker.consumers) == 1


@pytest.mark.needs(remote=True)
@pytest.mark.parametrize("fault", ["cut", "black_hole"])
def test_an_idle_worker_notices_a_dead_connection(site, rig, fault):
    site.deploy(lease=3)
    site.worker(url=rig.proxied_url)
    site.work.enqueue(1)
    site.wait_done([1])
    site.work.using(delay=2).enqueue(2)
    getattr(rig.proxy, fault)()
    site.wait_done([2])


@pytest.mark.needs(remote=True)
def test_workers_wait_for_a_broker_that_is_down(site, rig):
    before = site.worker()
    with rig.crashed():
        during = site.worker(wait=False)
        until(lambda: "will be tried again" in during.log)
    until(lambda: during.consumers)
    during.kill()
    site.work.enqueue(1)
    site.wait_done([1])
    assert site.runs(ok=True)[0].pid in before.consumers


@pytest.mark.needs(remote=True)
def test_a_worker_stops_even_while_its_broker_is_out_of_reach(site, rig):
    site.work.enqueue(1, script=["wait:go"])
    worker = site.worker("--grace", "0.2", url=rig.proxied_url)
    site.wait_started()
    rig.proxy.black_hole(new_ones_too=True)
    assert worker.stop() == 0
    assert "is killed" not in worker.log
