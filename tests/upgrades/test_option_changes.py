"""A deploy changes an option, so that old and new declarations meet on one broker."""

import asyncio
from dataclasses import dataclass

import pytest

from postroad import App, event
from postroad.client import connections
from postroad.core.errors import ConfigError
from tests.support.inline import work_until
from tests.support.rigs import BACKENDS
from tests.support.waiting import auntil

COUNT = 5


class Version:
    """One version of an app. Each use of it has connections of its own, as a process has."""

    def __init__(
        self, *, task=None, on=None, events=("thing.changed",), event_key="key", subscribes=True
    ):
        self._task, self._on, self._subscribes = task, on, subscribes
        self._events = [self._event(name, event_key) for name in events]

    @staticmethod
    def _event(name, key):
        @event(name, key=key, topic="thing", partitions=2)
        @dataclass
        class Thing:
            n: int
            key: str

        return Thing

    def _start(self, url):
        connections._open.clear()
        app, done = App("shop", broker=url, history=False), []

        async def work(n: int, key: str):
            await asyncio.sleep(
                0.03 * max(COUNT - n, 0)
            )  # If they run at once, the last ends first.
            done.append(n)

        async def react(thing):
            await work(thing.n, thing.key)

        if self._task is not None:
            send = app.task("work", **{"partitions": 2} | self._task)(work).enqueue
        else:
            if self._subscribes:
                app.on(*self._events, group="work", **{"partitions": 2} | (self._on or {}))(react)

            def send(n, key):
                app.publish(self._events[-1](n, key))

        app._registry.connections()
        return app, send, done

    def send(self, url, numbers=range(COUNT)):
        _, send, _ = self._start(url)
        for n in numbers:
            send(n, "k")

    def work(self, url, count=0, meanwhile=lambda url: None):
        """Run a worker until `count` messages are handled, and return them in that order."""
        app, _, done = self._start(url)

        async def run():
            async with app.running():
                await asyncio.to_thread(meanwhile, url)
                await auntil(lambda: len(set(done)) >= count)

        asyncio.run(run())
        return list(dict.fromkeys(done))


IN_ORDER = list(range(COUNT))
ORDERED = Version()
UNORDERED = Version(on={"ordered": False})
KEYED_TASK = Version(task={"key": "key"})

order_changes = pytest.mark.parametrize(
    ("plain", "ordered"),
    [(UNORDERED, ORDERED), (Version(task={}), KEYED_TASK), (Version(event_key=None), ORDERED)],
    ids=["subscription-ordered", "task-key", "event-key"],
)
ORDER_IS_FIXED = ("rabbitmq", "sqs")
where_order_can_change = pytest.mark.on(*(name for name in BACKENDS if name not in ORDER_IS_FIXED))


def test_a_sender_does_not_turn_a_subscriptions_order_off(rig, backend):
    if backend not in ORDER_IS_FIXED:
        UNORDERED.work(rig.url)
    assert ORDERED.work(rig.url, COUNT, meanwhile=UNORDERED.send) == IN_ORDER


@where_order_can_change
@order_changes
def test_order_is_gained_with_the_senders_deployed_first(rig, backend, plain, ordered):
    plain.work(rig.url)
    ordered.send(rig.url)
    backlog = ordered.work(rig.url, COUNT)
    if backend == "redis" and ordered is ORDERED:  # Events that already wait get no order there.
        assert sorted(backlog) == IN_ORDER
        assert ordered.work(rig.url, COUNT, meanwhile=ordered.send) == IN_ORDER
    else:
        assert backlog == IN_ORDER


@where_order_can_change
@order_changes
def test_nothing_is_lost_with_the_workers_deployed_first(rig, plain, ordered):
    """A message that was sent without a key has no order to keep."""
    plain.work(rig.url)
    assert sorted(ordered.work(rig.url, COUNT, meanwhile=plain.send)) == IN_ORDER
    assert sorted(plain.work(rig.url, COUNT, meanwhile=ordered.send)) == IN_ORDER  # A rollback.


@pytest.mark.on(*ORDER_IS_FIXED)
@order_changes
@pytest.mark.parametrize("change", ["gain", "lose"])
def test_where_order_is_fixed_a_change_is_refused_and_loses_nothing(rig, plain, ordered, change):
    old, new = (plain, ordered) if change == "gain" else (ordered, plain)
    old.work(rig.url)
    with pytest.raises(ConfigError, match="under a new name"):
        new.work(rig.url)
    if ordered is KEYED_TASK:
        with pytest.raises(ConfigError, match="under a new name"):
            new.send(rig.url)
        old.send(rig.url)
    else:
        new.send(rig.url)
    assert sorted(old.work(rig.url, COUNT)) == IN_ORDER


@pytest.mark.parametrize("first", ["workers", "senders"])
def test_a_subscription_keeps_an_event_that_it_has_gained(rig, first):
    old, new = ORDERED, Version(events=("thing.changed", "thing.removed"))
    old.work(rig.url)
    if first == "workers":
        new.work(rig.url)
    else:
        new.send(rig.url)
    old.send(rig.url, [COUNT])  # This declares the subscription without the new event.
    # This sender has no subscription, so it cannot repair one.
    Version(events=("thing.removed",), subscribes=False).send(rig.url, [COUNT + 1])
    expected = [*(IN_ORDER if first == "senders" else ()), COUNT, COUNT + 1]
    assert new.work(rig.url, len(expected)) == expected


def test_a_sender_with_other_partitions_does_not_disturb_a_subscription(rig):
    assert ORDERED.work(rig.url, COUNT, Version(on={"partitions": 3}).send) == IN_ORDER


@pytest.mark.parametrize("first", ["workers", "senders"])
def test_a_keyed_task_changes_its_partitions_or_the_change_is_refused(rig, backend, first):
    old, new = KEYED_TASK, Version(task={"key": "key", "partitions": 3})
    old.work(rig.url)
    worker, sender = (new, old) if first == "workers" else (old, new)
    # A sender on Kafka uses the partitions that the topic has.
    if backend == "rabbitmq" or (backend, first) == ("kafka", "workers"):
        with pytest.raises(ConfigError, match="new name"):
            worker.work(rig.url, meanwhile=sender.send)
        worker = sender = old
    assert worker.work(rig.url, COUNT, meanwhile=sender.send) == IN_ORDER


def test_a_keyed_task_gains_debounce_where_it_can_lose_order(rig, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTROAD_STORE", f"sqlite:///{tmp_path}/store.db")
    debounced = Version(task={"key": "key", "debounce": 0.05})
    KEYED_TASK.send(rig.url)
    if backend in ORDER_IS_FIXED:
        with pytest.raises(ConfigError):
            debounced.work(rig.url)
        return
    app, _, done = debounced._start(rig.url)
    work_until(app, lambda: COUNT - 1 in done)
    assert done == sorted(done)

    debounced.send(rig.url, range(10, 20))
    assert debounced.work(rig.url, 1) == [19]
