import time
from itertools import pairwise

import pytest

from tests.support import ledger
from tests.support.scenario import Changed, Removed
from tests.support.waiting import SHORT_LEASE, until


@pytest.fixture
def site(site):
    site.use_store()
    return site


def test_duplicates_by_field_run_once_across_workers(site, kind):
    site.deploy(kind=kind, once="n")
    with site.app.batch():
        for n in range(300):
            site.work.enqueue(n % 100, script=["sleep:0.005"])
    site.burst("--processes", "3")
    assert sorted(run.n for run in site.runs()) == list(range(100))


def test_an_id_deduplicates_only_where_the_handler_has_once(site):
    site.deploy(groups={"careful": {"once": True}, "carefree": {}})
    for n in (1, 2):
        site.app.publish(Changed(n, "k"), id="same")
    site.app.publish(Changed(3, "k"))
    site.burst()
    assert (site.done(queue="shop.careful"), site.done(queue="shop.carefree")) == (
        [1, 3],
        [1, 2, 3],
    )
    if site.rig.features.replay:
        site.json("replay", "shop.careful", "--since", "earliest")
        site.burst()
        assert site.done(queue="shop.careful") == [1, 3]


def test_different_events_and_missing_values_are_not_duplicates(site):
    site.deploy(groups={"a": {"once": "key"}})
    for event in (Changed(1, "k"), Removed(2, "k"), Changed(3, "k"), Changed(4), Changed(5)):
        site.app.publish(event)
    site.burst()
    assert sorted(site.done()) == [1, 2, 4, 5]


def test_a_duplicate_waits_out_a_long_twin_without_blocking_others(site):
    site.deploy(once="key", lease=SHORT_LEASE, concurrency=2)
    site.work.enqueue(0, key="twin", script=["wait:go"])
    site.worker()
    site.wait_started()
    site.worker()
    with site.app.batch():
        for n in range(1, 30):
            site.work.enqueue(n, key="twin" if n < 20 else f"k{n}")
    site.wait_done(range(20, 30))
    well_past_the_first_lease = site.runs()[0].at + SHORT_LEASE + 3
    until(lambda: time.time() > well_past_the_first_lease)
    site.open("go")
    site.burst()
    assert sorted(run.n for run in site.runs()) == [0, *range(20, 30)]


def test_when_a_message_fails_its_duplicate_succeeds_and_neither_sticks(site):
    site.deploy(once="key", min_backoff=2, max_backoff=2)
    site.work.enqueue(1, key="k", script=["wait:go", "fail:9"])
    site.worker()
    site.wait_started()
    site.work.enqueue(2, key="k")
    site.open("go")
    site.wait_done([2])
    site.burst()
    assert site.done() == [2]
    assert site.dead() == []
    assert all(before.ended <= after.at for before, after in pairwise(site.runs()))


@pytest.mark.parametrize("end", ["crash", "dead letter", "purge"])
def test_a_message_that_was_never_done_blocks_no_later_one(site, end):
    site.deploy(once="key", lease=2)
    scripts = {"crash": ["hang_first", "reject:no"], "dead letter": ["reject:no"], "purge": []}
    site.work.enqueue(1, key="k", script=scripts[end])
    if end == "crash":
        worker = site.worker()
        site.wait_started()
        worker.kill()
    elif end == "purge":
        site.json("purge", "shop.work", "--yes")
    else:
        site.burst()
    site.work.enqueue(2, key="k")
    site.worker()
    site.wait_done([2])


def test_a_record_expires(site):
    site.deploy(once="n", once_for=1)
    site.worker()
    site.work.enqueue(1)
    site.wait_done([1])
    until(lambda: site.work.enqueue(1) and len(site.done()) > 1)
    first, second, *_ = site.runs()
    assert second.at - first.ended >= 1


class TestWithATransaction:
    @pytest.fixture
    def site(self, site):
        site.use_store(transactional=True)
        return site

    def assert_effects(self, site, numbers):
        site.burst()
        assert ledger.rows(site.database) == numbers
        sent = {(-run.n, run.id) for run in site.runs(queue="shop.a")}
        assert sorted(n for n, _ in sent) == numbers

    @pytest.mark.smoke
    def test_writes_and_sends_happen_once_wherever_a_crash_falls(self, site):
        site.deploy(once="n", lease=2, concurrency=1, prefetch=1, groups={"a": {"lease": 2}})
        scripts = {
            1: ["die_first", "transaction"],
            2: ["transaction:die_first"],
            3: ["transaction", "die_first"],
            4: ["transaction:fail:1"],
            5: ["transaction", "fail:1"],
        }
        for _ in range(2):
            for n, script in scripts.items():
                site.work.enqueue(n, script=script)
        self.assert_effects(site, [1, 2, 3, 4, 5])

    def test_a_holder_that_wakes_after_its_successor_is_unwound(self, site, rig):
        site.deploy(once="n", lease=2, groups={"a": {"lease": 2}})
        site.work.enqueue(1, script=["hang_first", "transaction"])
        frozen = site.worker()
        (first,) = site.wait_started()
        with rig.safe_to_freeze(), site.store_at_rest():
            frozen.freeze()
        site.worker()
        site.wait_done([1])
        site.open("")
        frozen.thaw()
        until(lambda: site.runs(pid=first.pid, n=1)[0].ended)
        assert site.runs(pid=first.pid, n=1)[0].error == "Duplicate"
        self.assert_effects(site, [1])

    def test_a_second_transaction_is_not_a_duplicate_of_the_first(self, site):
        site.deploy(once=True)
        site.work.enqueue(1, script=["transaction", "transaction"])
        site.burst()
        assert ledger.rows(site.database) == [1, 1]
