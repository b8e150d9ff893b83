"""`tenant` and its limits, in real workers. A task's `pad` names its tenant."""

import json
import re
import time

import pytest

from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.scenario import Changed
from tests.support.waiting import SHORT_LEASE, until

EXACT_TURNS = pytest.mark.on("sqlite", "postgres", "redis")

# A worker asks for a slot ahead of its call only after quick calls, which a busy machine lacks.
ASKS_AHEAD = """
    from postroad.worker.gates import tenant_limits

    tenant_limits.prefetch_depth = lambda *_: 2
"""


@pytest.fixture
def site(site):
    site.use_store()
    return site


def send(site, tenant, numbers, *script, key=None):
    with site.app.batch():
        for n in numbers:
            site.work.enqueue(n, key, script, pad=tenant)


def most_at_once(runs):
    return max(sum(other.at <= run.at < other.ended for other in runs) for run in runs)


@EXACT_TURNS
def test_a_backlog_does_not_delay_another_tenants_task_or_event(site):
    own = {"concurrency": 1, "prefetch": 1}
    site.deploy(tenant="pad", **own, groups={"g": own | {"tenant": "key", "ordered": False}})
    with site.app.batch():
        for n, tenant in enumerate(["deep"] * 40 + ["quick"]):
            site.work.enqueue(n, pad=tenant)
            site.app.publish(Changed(n, tenant))
    site.burst()
    for queue in ("shop.work", "shop.g"):
        assert site.done(queue=queue) == [0, 40, *range(1, 40)]


@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_send_in_a_transaction_has_its_tenant(site):
    site.use_store(transactional=True)
    site.deploy(tenant="pad")
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.work.enqueue(1, pad="acme")
    site.deploy(tenant="pad", tasks={"other": {}})
    site.worker("--only", "shop.other")  # It relays the outbox, and files nothing.
    inspector = site.app._registry.connection().broker.inspector
    [tenant] = until(lambda: io_thread.run(inspector.tenants(site.work._handler.spec, 9)))
    assert (tenant.name, tenant.ready) == ("acme", 1)


def test_a_tenant_at_its_limit_holds_up_nobody_and_a_killed_workers_slots_become_free(site):
    site.deploy(tenant="pad", tenant_concurrency=2, concurrency=4, attempts=1)
    doomed = site.worker(lease=SHORT_LEASE)
    send(site, "slow", range(25), "wait:go")
    send(site, "brisk", range(100, 105))  # Its name puts it in the same sub-queue.
    site.wait_done(range(100, 105))
    until(lambda: len([run for run in site.runs() if run.n < 100]) >= 2)
    assert len({run.n for run in site.runs() if run.n < 100}) == 2

    doomed.kill()
    site.open("go")
    survivor = site.worker()
    site.wait_done(range(25))
    assert {run.attempt for run in site.runs()} == {1}
    assert site.dead() == []
    assert not re.search("ERROR|Traceback", doomed.log + survivor.log)


@pytest.mark.on("sqlite")
def test_a_call_whose_slot_lapsed_before_it_could_start_goes_back(site):
    def slots_lapse_at():
        with ledger.connect(site.store) as db:
            rows = db.execute("SELECT value FROM postroad_records WHERE name GLOB 'tenant * b'")
            return [end for (value,) in rows for _, end in json.loads(value)["slots"].values()]

    site.store = f"sqlite:///{site.folder}/store.db"
    site.deploy(tenant="pad", tenant_concurrency=1, concurrency=1, lease=SHORT_LEASE, attempts=1)
    send(site, "a", [1], "wait:go")
    site.extended_worker(ASKS_AHEAD, prefetch=10)
    site.wait_started(n=1)
    send(site, "b", [2])
    until(slots_lapse_at)
    with site.store_at_rest():
        until(lambda: time.time() > max(slots_lapse_at(), default=0))
        site.open("go")
        site.wait_done([1])
    site.wait_done([2])
    assert [(run.redelivered, run.attempt) for run in site.runs(n=2)] == [(True, 1)]


@EXACT_TURNS
def test_workers_share_a_tenants_slots(site):
    site.deploy(tenant="pad", tenant_concurrency=2, lease=600)
    site.worker(), site.worker()
    send(site, "a", range(30), "sleep:0.03")
    send(site, "b", [100, 101], "wait:go")
    site.wait_done(range(30))
    until(lambda: site.runs(n=100) and site.runs(n=101))
    assert most_at_once([run for run in site.runs() if run.n < 100]) <= 2


@pytest.mark.on("sqlite")
def test_a_worker_that_stops_frees_its_slots_at_once(site):
    site.deploy(tenant="pad", tenant_concurrency=1, lease=3_600)
    send(site, "a", range(5))
    site.burst()
    send(site, "a", range(5, 10))
    site.burst()
    assert site.done() == list(range(10))


@pytest.mark.on("sqlite")
def test_a_message_that_goes_back_to_wait_for_its_tenant_is_neither_lost_nor_tried(site):
    """The bodies are so large that the worker keeps none of those that wait."""
    limits = {"tenant": "pad", "tenant_concurrency": 1, "prefetch_bytes": 1_000, "attempts": 1}
    others = [{"once": "n"}, {"keep_result": True}, {"key": "key"}, {"key": "n", "debounce": 0}]
    site.deploy(tasks={f"t{at}": limits | other for at, other in enumerate(others)}, kind="async")
    site.worker()
    for n in range(2):
        for task in site.tasks.values():
            task.enqueue(n, str(n), ["wait:go"], pad="a" * 600)
        site.wait_started(len(others))
    for name in site.tasks:
        until(lambda queue=f"shop.{name}": site.stats(queue).delayed)
    site.open("go")
    for name in site.tasks:
        site.wait_done(range(2), name=name)
    assert {run.attempt for run in site.runs()} == {1}


@pytest.mark.on("sqlite")
def test_a_slot_is_kept_for_as_long_as_its_call_runs(site):
    site.deploy(tenant="pad", tenant_concurrency=1, lease=1)
    first = site.worker()
    send(site, "a", [1], "wait:go")
    [run] = site.wait_started()

    def slots_end():
        store = site.app._registry.connections().store
        [record] = io_thread.run(store.records.read(["tenant shop.work a"])).records
        return record and max(until for _, until in json.loads(record.value)["slots"].values())

    until(lambda: (slots_end() or 0) > run.at + 2)
    assert first.is_running()


@pytest.mark.on("sqlite", "redis", "rabbitmq")
def test_each_tenant_has_its_own_rate_over_all_workers(site):
    site.deploy(tenant="pad", tenant_rate="1/h", lease=600)
    site.worker(), site.worker()
    for tenant in range(4):
        send(site, str(tenant), range(100 * tenant, 100 * tenant + 20))
    until(lambda: len(site.done()) >= 4)
    send(site, "late", [900])
    site.wait_done([900])
    assert sorted(n // 100 for n in site.done()) == [0, 1, 2, 3, 9]


@pytest.mark.on("sqlite")
def test_a_tenants_starts_are_spaced_by_its_rate(site):
    site.deploy(tenant="pad", tenant_rate="20/s")
    site.worker()
    sent_at = time.time()
    send(site, "a", range(20))
    site.wait_done(range(20))
    assert all(run.at >= sent_at + 0.05 * place - 0.02 for place, run in enumerate(site.runs()))


@EXACT_TURNS
def test_keys_stay_in_order_under_a_limit_with_failures_and_a_kill(site):
    site.deploy(tenant="pad", key="key", tenant_concurrency=2, lease=1)
    with site.app.batch():
        for n in range(36):
            script = {7: ["wait:go"], 20: ["fail:1"]}.get(n, [])
            site.work.enqueue(n, f"k{n % 6}", script, pad=f"t{n % 2}")
    doomed = site.worker()
    site.wait_started(n=7)
    doomed.kill()
    site.open("go")
    site.burst()
    assert set(site.done()) == set(range(36))
    site.assert_key_order()


@pytest.mark.on("kafka")
def test_more_limited_tenants_than_a_partition_has_room_for_hold_up_nobody(site):
    """Bare bodies name no tenant in a header, so they all go to the same partition."""
    site.deploy(tenant="n", tenant_rate="1/h", partitions=1, lease=600)
    site.worker()
    messages = [site.work_message(n) for n in [*sorted([*range(300)] * 2), 900]]
    assert not io_thread.run(site.app._registry.connection().broker.send(messages))
    site.wait_done([*range(300), 900])
    assert len(site.done()) == 301


@pytest.mark.on("rabbitmq")
def test_a_key_is_refused_where_the_broker_cannot_take_turns(site):
    worker = site.worker(wait=False, tenant="pad", key="key")
    assert worker.wait() != 0
    assert "has tenant= and a key" in worker.log
