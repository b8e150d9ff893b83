"""The store's port, on each backend that can be one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from postroad.backends import create_broker
from postroad.core.urls import BrokerURL
from postroad.ports.store import LockResult
from postroad.runtime import io_thread
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite", "postgres", "redis")


@pytest.fixture
def stores(rig):
    """Each with a connection of its own."""
    brokers = [create_broker(BrokerURL(rig.url)) for _ in range(4)]
    yield [broker.store for broker in brokers]
    for broker in brokers:
        io_thread.run(broker.close())


def test_a_lock_is_held_renewed_freed_and_done(stores):
    store, name = stores[0], "ключ {x} '\"%"

    def lock(owner, lease=60, name=name):
        return io_thread.run(store.lock(owner, {name: lease}))[0]

    assert [lock("a"), lock("b"), lock("a")] == [LockResult.OURS, LockResult.BUSY, LockResult.OURS]
    io_thread.run(store.unlock("b", {name: None}))
    assert lock("b") is LockResult.BUSY
    io_thread.run(store.unlock("a", {name: None}))
    assert lock("b", lease=0.2) is LockResult.OURS
    until(lambda: lock("a") is LockResult.OURS)
    assert lock("a", lease=3_600, name="brief") is LockResult.OURS
    io_thread.run(store.unlock("a", {name: 3_600, "brief": 0.2}))
    until(lambda: io_thread.run(store.prune()) or lock("b", name="brief") is LockResult.OURS)
    assert lock("b") is LockResult.DONE


def test_racing_owners_do_each_name_once(stores):
    def race(number):
        store, owner, mine = stores[number], str(number), []
        waiting = [str(n) for n in range(300)][:: 1 if number % 2 else -1]
        while waiting:
            asked = waiting[:25]
            answers = dict(
                zip(asked, io_thread.run(store.lock(owner, dict.fromkeys(asked, 60))), strict=True)
            )
            won = [name for name in asked if answers[name] is LockResult.OURS]
            io_thread.run(store.unlock(owner, dict.fromkeys(won, 600)))
            mine += won
            waiting = waiting[25:] + [name for name in asked if answers[name] is LockResult.BUSY]
        return mine

    with ThreadPoolExecutor(4) as pool:
        assert sorted(int(name) for won in pool.map(race, range(4)) for name in won) == list(
            range(300)
        )


def test_turns_are_handed_out_in_batches_up_to_the_horizon(stores):
    first = io_thread.run(stores[0].reserve("q", 3, interval=100, horizon=450))
    second = io_thread.run(stores[1].reserve("q", 9, interval=100, horizon=450))
    third = io_thread.run(stores[2].reserve("q", 9, interval=100, horizon=450))
    assert [slots.count for slots in (first, second, third)] == [3, 2, 0]
    assert [first.wait, second.wait, third.wait] == pytest.approx([0, 300, 50], abs=30)


def test_marks_are_kept_expired_and_deleted(stores):
    store = stores[0]
    for kind, name, keep in (
        ("a", "kept", None),
        ("a", "brief", 0.2),
        ("a", "gone", 60),
        ("b", "x", 60),
    ):
        io_thread.run(store.mark(kind, name, f"is {name}", keep))
    io_thread.run(store.mark("a", "gone", None))
    until(lambda: io_thread.run(store.marks("a")).values == {"kept": "is kept"})
    io_thread.run(store.prune())
    assert io_thread.run(store.marks("b")).values == {"x": "is x"}


@pytest.mark.on("postgres", "redis")
def test_while_the_store_is_down_only_those_that_need_it_wait(site, rig, tmp_path):
    careful = {"once": True, "attempts": 1}
    groups = {"once": careful, "rate": {"rate": "100/s", "attempts": 1}, "free": {}}
    site.deploy(url=f"sqlite:///{tmp_path}/broker.db", store=rig.url, groups=groups)
    before = site.worker()
    with rig.crashed():
        during = site.worker()
        for n in range(5):
            site.app.publish(Changed(n, str(n)))
        site.wait_done(range(5), queue="shop.free")
        until(lambda: "for duplicates failed" in before.log + during.log)
        assert {run.queue for run in site.runs()} == {"shop.free"}
    for queue in ("shop.once", "shop.rate"):
        site.wait_done(range(5), queue=queue)
    assert {run.attempt for run in site.runs()} == {1}


@pytest.mark.on("postgres", "redis")
def test_a_handler_that_cannot_renew_its_lock_is_cancelled(site, rig, tmp_path):
    site.deploy(url=f"sqlite:///{tmp_path}/broker.db", store=rig.proxied_url, once=True, lease=2)
    site.work.enqueue(1, script=["wait:go"])
    site.worker()
    site.wait_started()
    rig.proxy.black_hole(new_ones_too=True)
    until(lambda: site.runs()[0].error)
    site.open("go")
    rig.proxy.heal()
    site.wait_done([1])
    assert [run.attempt for run in site.runs()] == [1, 1]
