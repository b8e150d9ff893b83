"""The order in which a `Republisher` tries its copies."""

import asyncio
from functools import partial

from postroad.backends.shared import republisher
from postroad.backends.shared.republisher import Republisher
from postroad.core.errors import QueueFull, Unavailable
from tests.support.waiting import auntil


def publish(messages, answers, is_obsolete=lambda message, batches: False, on_stored=None):
    """The batches that were sent, and the messages that were stored, in order.

    The broker gives each answer in turn: an error for the batch, or the messages that it refuses.
    """
    batches, stored = [], []

    async def send(batch):
        batches.append("".join(batch))
        answer = answers.pop(0) if answers else ""
        if isinstance(answer, BaseException):
            raise answer
        return {index: QueueFull() for index, message in enumerate(batch) if message in answer}

    def record(message):
        stored.append(message)
        if on_stored:
            on_stored(message)

    async def main():
        copies = Republisher(send)
        for each in messages:
            copies.publish(each, partial(record, each), partial(is_obsolete, each, batches))
        await auntil(lambda: copies.is_idle, 30)
        assert not copies.is_failing

    asyncio.run(main())
    return batches, "".join(stored)


def test_a_batch_that_fails_keeps_its_place(monkeypatch):
    monkeypatch.setattr(republisher, "_MAX_BATCH", 2)
    answers = [Unavailable(), asyncio.CancelledError()]
    assert publish("abc", answers) == (["ab", "ab", "ab", "c"], "abc")


def test_a_refused_copy_goes_to_the_back(monkeypatch):
    monkeypatch.setattr(republisher, "_MAX_BATCH", 2)
    assert publish("abcd", ["a", "", "a"]) == (["ab", "cd", "a", "a"], "bcda")


def test_a_copy_that_has_become_obsolete_is_dropped():
    def is_obsolete(message, batches):
        return message == "a" and bool(batches)

    assert publish("ab", [Unavailable()], is_obsolete) == (["ab", "b"], "b")


def test_a_callback_that_raises_does_not_lose_the_rest_of_its_batch():
    def on_stored(message):
        if message == "a":
            raise ConnectionError

    assert publish("abc", ["c"], on_stored=on_stored) == (["abc", "c"], "abc")


def test_flush_returns_once_publishing_fails():
    async def send(batch):
        raise Unavailable

    async def main():
        copies = Republisher(send)
        copies.publish("a")
        await asyncio.wait_for(copies.flush(is_blocked=lambda: False), 30)
        assert (copies.is_failing, copies.is_idle) == (True, False)
        copies.cancel()

    asyncio.run(main())
