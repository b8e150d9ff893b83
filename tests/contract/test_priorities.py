"""Levels of `priority` and buckets of tenants take turns, and operators see one queue."""

from itertools import pairwise

import pytest

from postroad.admin import dead_letters
from postroad.core.priorities import LEVELS
from postroad.runtime import io_thread
from tests.contract.test_peek import ids, locate
from tests.support import ledger
from tests.support.stored_schedules import set_back
from tests.support.waiting import SHORT_LEASE, until

HIGH, NORMAL, LOW = range(100, 200), range(200, 300), range(300, 400)

# On a busy machine, a worker would otherwise give up on a level that is slow to deliver.
PATIENT = """
    from postroad.backends.kafka import queue_consumer
    from postroad.backends.sub_queues import consumer

    assert queue_consumer._JOIN_TIME and consumer._MAX_TURN_WAIT  # Neither has been renamed.
    queue_consumer._JOIN_TIME = consumer._MAX_TURN_WAIT = 60
"""


def send(site, **numbers_by_level):
    with site.app.batch():
        for level, numbers in numbers_by_level.items():
            for n in numbers:
                site.work.using(priority=level).enqueue(n)


def check_turns(site, **options):
    site.deploy(priority="normal", concurrency=1, **options)
    send(site, low=LOW[:3], normal=NORMAL[:3], high=HIGH[:60])
    site.extended_worker(PATIENT)
    site.wait_done([*LOW[:3], *NORMAL[:3], *HIGH[:60]])
    order = site.done()
    assert sum(n in HIGH for n in order[:50]) >= 45, order
    for level in (NORMAL, LOW):
        turns = [-1, *(at for at, n in enumerate(order) if n in level)]
        assert max(after - before for before, after in pairwise(turns)) <= 25, order


def test_higher_levels_go_first_and_each_level_gets_one_turn_in_25(site):
    check_turns(site, prefetch=1)


@pytest.mark.on("sqlite", "postgres", "redis")
def test_the_same_holds_among_prefetched_messages(site):
    check_turns(site, prefetch=100)


@pytest.mark.on("sqlite")
def test_a_high_message_passes_the_low_ones_that_a_worker_has_prefetched(site, kind):
    site.deploy(priority="low", concurrency=1, prefetch=12, kind=kind)
    with site.app.batch():
        site.work.enqueue(0, script=["wait:go"])
        for n in LOW[:10]:
            site.work.enqueue(n)
    site.worker()
    site.wait_started()
    site.work.using(priority="high").enqueue(1)
    until(lambda: site.stats().unacked == 12)
    site.open("go")
    site.wait_done(LOW[:10])
    assert site.done()[:2] == [0, 1]


def test_every_level_survives_a_kill_and_shares_one_queue_of_dead_letters(site):
    site.deploy(priority="normal", attempts=2)
    worker = site.worker(lease=SHORT_LEASE)
    for n, level in enumerate(["high", "normal", "low"]):
        site.work.using(priority=level).enqueue(n, script=["wait:go", "fail_until:mended"])
        site.work.using(priority=level, delay=0.2).enqueue(10 + n, script=["snooze:0.05"])
    site.wait_done([10, 11, 12])
    until(lambda: {0, 1, 2} <= {run.n for run in site.runs()})
    worker.kill()
    site.open("go")
    site.worker()
    until(lambda: site.stats().dead == 3)
    assert [letter["payload"]["n"] for letter in site.dead()] == [0, 1, 2]
    assert [queue["name"] for queue in site.json("queues")] == ["shop.work"]

    site.open("mended")
    assert site.json("dead", "redrive", "shop.work", "--all")["count"] == 3
    site.wait_done([0, 1, 2])
    assert {run.queue for run in site.runs()} == {"shop.work"}
    assert site.dead() == []


@pytest.mark.on("sqlite")
def test_a_retry_a_snooze_and_a_redrive_keep_their_level(site):
    site.deploy(priority="low", concurrency=1, prefetch=1)
    high = site.work.using(priority="high")
    high.enqueue(1, script=["fail_until:mended", "retry:0"])
    site.worker("--burst", attempts=1).wait()
    site.open("mended")
    send(site, normal=NORMAL[:5])
    high.enqueue(2, script=["snooze:0"])
    site.json("dead", "redrive", "shop.work", "--all")
    site.burst()
    assert sorted(site.done()[:2]) == [1, 2]
    assert [run.error for run in site.runs(n=1)] == ["ValueError", "Retry", None]
    assert [run.error for run in site.runs(n=2)] == ["Snooze", None]


@pytest.mark.on("sqlite", "postgres")
def test_a_send_in_a_transaction_has_its_level(site):
    site.deploy(priority="low", concurrency=1, prefetch=1)
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.work.enqueue(3)
        site.work.using(priority="normal").enqueue(2)
        site.work.using(priority="high").enqueue(1)
    site.burst()
    assert site.done() == [1, 2, 3]


@pytest.mark.on("sqlite")
def test_a_stored_schedule_has_its_level(site):
    site.deploy(priority="low", concurrency=1, prefetch=1, tasks={"other": {}})
    site.work.enqueue(2)
    site.work.using(priority="high").schedule("hourly", every="1h").save(1)
    set_back(site.work, 3_600)
    site.worker("--only", "shop.other")
    until(lambda: site.stats().ready == 2)
    site.burst()
    assert site.done() == [1, 2]


@pytest.mark.on("sqlite")
def test_a_pause_a_search_and_a_trace_cover_every_level(site):
    site.deploy(priority="normal", attempts=1)
    sent = [site.work.using(priority=level).enqueue(1, script=["reject:no"]).id for level in LEVELS]
    assert site.cli("pause", "shop.work").returncode == 0
    site.worker()
    assert ids(site) == sent
    assert ids(site, label=sent[2]) == sent[2:]
    assert not site.runs()
    site.cli("resume", "shop.work")
    until(lambda: site.stats().dead == 3)
    [letter] = io_thread.run(dead_letters.find(*locate(site), sent[0], 10))
    assert letter.envelope.id == sent[0]
    shown = until(lambda: "Reject" in (text := site.cli("trace", sent[0]).stdout) and text)
    assert "shop.work" in shown
    assert ":high" not in shown


@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_tenant_at_its_limit_keeps_the_order_of_its_levels(site):
    site.deploy(priority="normal", tenant="pad", tenant_concurrency=1)
    with site.app.batch():
        for n in [*LOW[:15], *HIGH[:40]]:
            task = site.work.using(priority="high" if n in HIGH else "low")
            task.enqueue(n, script=["sleep:0.1"], pad="acme")
    inspector = site.app._registry.connection().broker.inspector
    [tenant] = io_thread.run(inspector.tenants(site.work._handler.spec, 9))
    assert (tenant.name, tenant.ready) == ("acme", 55)
    site.worker()
    site.wait_started(30)
    assert 1 <= sum(run.n in LOW for run in site.runs()[:30]) <= 5, site.done()


def test_a_deploy_that_removes_the_option_still_runs_every_level(site):
    site.deploy(priority="low")
    site.work.enqueue(1)
    site.deploy()
    site.worker()
    site.wait_done([1])
    site.deploy(priority="high")  # An old sender is still running.
    site.work.enqueue(2)
    site.wait_done([2])


def test_purge_and_remove_reach_every_level_though_a_sender_made_only_some(site):
    site.deploy(priority="low", tasks={"other": {"priority": "high"}})
    send(site, low=LOW[:2], high=HIGH[:1])
    site.tasks["other"].enqueue(1)
    until(lambda: site.stats().ready == 3)
    assert site.dead() == []
    assert site.json("purge", "shop.work", "--yes")["count"] == 3
    site.json("remove", "shop.other", "--yes")
    until(lambda: [(q["name"], q["ready"]) for q in site.json("queues")] == [("shop.work", 0)])


@pytest.mark.on("rabbitmq", "kafka", "sqs")
def test_tenants_take_turns_in_sub_queues_where_the_broker_cannot_do_it(site):
    site.deploy(tenant="key", concurrency=1, prefetch=1, lease=SHORT_LEASE)
    with site.app.batch():
        for n in range(20):
            site.work.enqueue(n, "busy")
        site.work.enqueue(100, "quiet", ["wait:go"])
        site.work.enqueue(200)
    worker = site.extended_worker(PATIENT)
    site.wait_started(n=100)
    assert len(site.runs()) <= 4
    worker.kill()
    site.open("go")
    site.deploy()  # Without the option, a worker still finds the sub-queues.
    site.worker()
    site.wait_done([*range(20), 100, 200])
    assert [queue["name"] for queue in site.json("queues")] == ["shop.work"]
