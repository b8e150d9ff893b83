"""Listing a queue's messages, and looking up messages and dead letters by id or key."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from postroad.admin import dead_letters, messages
from postroad.admin.dead_letters import Selection
from postroad.admin.messages import MessageFilter
from postroad.admin.queues import find_queue
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread
from tests.support.scenario import Changed, Removed
from tests.support.waiting import until


def locate(site, queue="shop.work"):
    connection = site.app._registry.connection()
    return connection, io_thread.run(find_queue(connection, queue))


def page(site, state="waiting", *, limit=5_000, offset=0, queue="shop.work", **which):
    place, which = locate(site, queue), MessageFilter(**which)
    return io_thread.run(messages.read_page(*place, state, which, limit=limit, offset=offset))


def ids(site, state="waiting", **options):
    return [message.envelope.id for message in page(site, state, **options).messages]


@pytest.mark.needs(peek=True)
def test_each_message_is_listed_in_its_state_and_is_not_disturbed(site):
    site.deploy(concurrency=1, prefetch=1, min_backoff="1h", max_backoff="1h")
    site.work.enqueue(0)
    retried = site.work.enqueue(1, script=["fail:1"]).id
    delayed = site.work.using(delay="3h").enqueue(2).id
    site.worker()
    site.wait_done([0])
    until(lambda: sorted(ids(site, "delayed")) == sorted([retried, delayed]))
    running = site.work.enqueue(3, script=["wait:go"]).id
    site.wait_started(n=3)
    waiting = [site.work.enqueue(n).id for n in (4, 5)]
    until(lambda: ids(site, "running") == [running])
    until(lambda: sorted(ids(site)) == sorted(waiting))
    later = {each.envelope.id: each for each in page(site, "delayed").messages}
    assert (later[retried].attempt, later[delayed].attempt) == (2, 1)
    assert later[delayed].due == pytest.approx(time.time() + 3 * 3_600, abs=600)
    assert ids(site, "delayed", label=delayed) == [delayed]
    assert ids(site, "running", label=running) == [running]
    assert ids(site, "running", label=delayed) == []
    site.open("go")
    site.wait_done([3, 4, 5])
    assert [(run.attempt, run.redelivered) for run in site.runs() if run.n > 3] == [(1, False)] * 2


@pytest.mark.needs(peek=True)
def test_a_delayed_message_waits_once_it_is_due(site):
    sent = site.work.using(delay=0.2).enqueue(0).id
    until(lambda: ids(site) == [sent])
    assert ids(site, "delayed") == []


@pytest.mark.needs(peek=True)
@pytest.mark.parametrize("key", ["key", None], ids=["ordered", "unordered"])
def test_pages_hold_each_message_once_and_a_keys_messages_in_order(site, key):
    site.deploy(key=key)
    with site.app.batch():
        sent = [site.work.enqueue(n, key="hot" if n % 2 else f"k{n}").id for n in range(2_200)]
    listed = ids(site)
    assert sorted(listed) == sorted(sent)
    assert ids(site, offset=990, limit=20) == listed[990:1_010]
    assert page(site, offset=2_190, limit=9).has_more
    assert not page(site, offset=2_190, limit=10).has_more
    assert ids(site, label=sent[2_101]) == [sent[2_101]]
    assert ids(site, where=lambda envelope: b":2100," in envelope.body) == [sent[2_100]]
    assert ids(site, label="nul \0 and \udc80") == ids(site, key="") == []
    if key:
        hot = set(sent[1::2])
        assert ids(site, key="hot") == ids(site, label="hot") == sent[1::2]
        assert [each for each in listed if each in hot] == sent[1::2]
    site.json("purge", "shop.work", "--yes")
    assert ids(site) == []


@pytest.mark.needs(peek=True)
def test_delayed_messages_are_paged_even_if_many_are_due_at_one_moment(site):
    later = site.work.using(at=datetime.now(UTC) + timedelta(hours=1))
    with site.app.batch():
        sent = [later.enqueue(n).id for n in range(2_100)]
    assert sorted(ids(site, "delayed")) == sorted(sent)
    assert ids(site) == ids(site, "running") == []


@pytest.mark.needs(peek=True)
def test_a_subscription_lists_only_its_own_events(site):
    site.app.on(Changed, group="a")(lambda thing: None)
    registry = site.app._registry
    io_thread.run(registry.connection().broker.declare([registry.handlers["shop.a"].spec]))
    sent = [site.app.publish(event(1, "k")).id for event in (Changed, Removed, Changed)]
    assert ids(site, queue="shop.a") == ids(site, queue="shop.a", key="k") == sent[::2]


@pytest.mark.needs(peek=False)
def test_peek_is_refused_where_it_would_count_as_a_delivery(site):
    site.work.enqueue(0)
    with pytest.raises(ConfigError, match="counts looking at a message as delivering it"):
        ids(site)


def test_dead_letters_are_looked_up_by_id_or_key_and_redriven_in_order(site):
    site.deploy(key="key", attempts=1)
    keys = ["7", "77", "7", 'é"%', "7"]
    sent = [site.work.enqueue(n, key, ["fail_until:fixed"]).id for n, key in enumerate(keys)]
    site.work.using(id="77").enqueue(5, "other", ["fail_until:fixed"])
    site.burst()

    def find(label, limit=10):
        letters = io_thread.run(dead_letters.find(*locate(site), label, limit))
        return sorted(letter.envelope.id for letter in letters)

    assert find("7") == sorted(sent[::2])
    assert len(find("7", limit=2)) == 2
    assert find("77") == sorted([sent[1], "77"])
    assert find('é"%') == find(sent[3]) == [sent[3]]
    assert find("nul \0") == []
    site.open("fixed")
    connections, spec = site.app._registry.connections(), locate(site)[1]
    redrive = dead_letters.redrive(connections, spec, Selection(key="7"), int)
    assert io_thread.run(redrive).moved == 3
    site.burst()
    assert site.done() == [0, 2, 4]
