"""Races that need so many coincidences that the model's few seeds may not meet them."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

import pytest

from postroad.client.results.follow_up import FollowUp
from postroad.client.results.store import ResultStore
from postroad.core.errors import QueueFull
from postroad.core.results import duplicates, transitions, upkeep, workflows
from postroad.core.results.lifecycle import wake, with_workflow
from postroad.core.results.record import Send, Start, Step, StoredValue, step_names
from postroad.core.results.transitions import Verdict
from postroad.core.results.workflows import UnsentStep
from tests.unit.results.checker import decode
from tests.unit.results.fake_servers import FakeStore
from tests.unit.results.fake_time import FakeTimeLoop

VALUE = StoredValue("1")
LEASE, KEEP = 30, 60


def send_of(token, name="shop.work 7", **fields):
    queue, _, id = name.rpartition(" ")
    return Send(name, queue or "shop.work", id, token, 1, KEEP, **fields)


def claim(send, owner, record, now):
    return transitions.claim(send, owner, 1, 0, LEASE, record, now)


def test_a_send_after_the_request_to_cancel_still_runs():
    first, second = send_of("first"), send_of("second")
    record = transitions.cancel(claim(first, "a", None, 1), 2)
    record = transitions.announce(second, record, 3)
    after_stop = transitions.fail("a", None, 0, None, record, 4)
    for before in (after_stop, record):  # The first call stops, or its worker dies.
        record = claim(second, "b", before, 100)
        assert transitions.verdict(second, "b", record, 100) is Verdict.RUN
        record = transitions.succeed("b", VALUE, None, record, 101)
        assert transitions.verdict(first, "c", claim(first, "c", record, 102), 102) is Verdict.SKIP


def test_a_cancelled_record_outlives_the_ack_of_its_long_delayed_message():
    send = send_of("first", delay=1_000)
    record = transitions.cancel(transitions.announce(send, None, 1), 2)
    assert record.expires_at() is None
    assert claim(send, "a", record, 1_001).expires_at() == 1_001 + KEEP


def test_a_purge_cancels_the_message_of_a_worker_that_has_just_died_but_not_a_running_one():
    record = upkeep.purge(2, claim(send_of("first"), "a", None, 1), 2)
    assert upkeep.fall_due(record, record.due_at()).state == "cancelled"
    assert transitions.renew("a", LEASE, None, record, 20).due_at() is None


def test_a_nested_workflow_that_died_before_its_first_run_is_sent_again_by_a_redrive():
    def unsent(redrive):
        send = send_of(f"token-{redrive}", is_workflow=True)
        return UnsentStep(None, send, Step("parent", "p", 0, "shop.work", VALUE), False, redrive)

    record = claim(unsent(0).send, "a", workflows.record_step(unsent(0), False, None, 1), 2)
    record = transitions.fail("a", "WorkerKilled", None, None, record, 3)
    assert workflows.must_send(unsent(1), workflows.record_step(unsent(1), False, record, 4))


def test_a_slow_follow_up_does_not_confirm_the_message_of_a_later_wake():
    first = wake(claim(send_of("first", is_workflow=True), "a", None, 1), 2)
    assert not upkeep.finish_follow_up(first, first, 4).needs_follow_up
    assert upkeep.finish_follow_up(first, wake(first, 3), 4).needs_follow_up


class Site:
    """The real `ResultStore` and `FollowUp` over a store that takes `latency` for each read."""

    def __init__(self, loop):
        self.latency, self.full_queues, self.sent = 0, set(), []
        self._loop, self._fake = loop, FakeStore(lambda *_: None)
        self.store = ResultStore(SimpleNamespace(read=self._read, write=self._write))

    def run(self, coroutine):
        task = self._loop.create_task(coroutine)
        self._loop.run_until(task.done)
        return task.result()

    def update(self, *changes):
        updated = self.run(self.store.update(changes))
        self.run(FollowUp(self.store, None, self._send_all).run(updated.to_follow_up))

    def record(self, name):
        return decode(self._fake.get(name))

    async def _read(self, names):
        await asyncio.sleep(self.latency)
        return self._fake.read(names)

    async def _write(self, writes):
        return self._fake.write(writes)

    async def _send_all(self, messages):
        if any(message.destination.name in self.full_queues for message in messages):
            raise QueueFull("It is full.")
        self.sent += (message.destination.name for message in messages)


@pytest.fixture
def site(no_old_apps):
    loop = FakeTimeLoop()
    with loop.installed():
        yield Site(loop)
    loop.close()


def test_a_slow_read_does_not_put_the_clock_ahead(site):
    site.latency = 20
    site.run(site.store.read(["shop.work 7"]))
    assert site.store.now() == pytest.approx(time.time(), abs=0.001)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_worker_that_stalled_after_its_claim_does_not_keep_the_once_name(site, is_kept):
    send = send_of("first", once="key", once_for=KEEP, is_workflow=True)
    if is_kept:
        site.update((send.name, partial(claim, send, "a")), (send.name, upkeep.remove))
    site.update(("once key", partial(duplicates.take_once, send)))
    assert site.record("once key").has_ended


def test_a_worker_that_has_lost_a_closed_workflow_stores_no_step(site):
    send = send_of("first", is_workflow=True)
    site.update(
        (send.name, partial(claim, send, "a")),
        (send.name, lambda record, now: with_workflow(record, steps=1)),
        (send.name, upkeep.remove),
    )
    (name,) = step_names(send.name, send.token, 1)
    step = Step(send.name, send.token, 0, "shop.work", VALUE)
    unsent = UnsentStep(None, send_of(name, name), step, is_event=False)
    site.update((name, partial(workflows.record_step, unsent, False)))
    assert not workflows.must_send(unsent, site.record(name))
    assert site.record(name).expires_at() is not None


def test_a_full_queue_holds_up_the_waking_of_no_other_workflow(site):
    def woken(name, record, now):
        record = claim(send_of("first", name, is_workflow=True), "a", record, now)
        return wake(with_workflow(record, start=Start("work", "tid", None, VALUE)), now)

    names = "shop.full 1", "shop.other 1"
    site.full_queues.add("shop.full")
    with pytest.raises(QueueFull):
        site.update(*((name, partial(woken, name)) for name in names))
    assert site.sent == ["shop.other"]
    assert [site.record(name).needs_follow_up for name in names] == [True, False]
