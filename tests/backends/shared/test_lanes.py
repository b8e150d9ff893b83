"""Key order within the partitions that one worker owns."""

import math

from hypothesis import given
from hypothesis import strategies as st

from postroad.backends.shared.lanes import Lanes
from postroad.core.envelope import Delivery, Envelope
from postroad.core.outcomes import Ack, Dead, Release, RetryLater


def fill(lanes, keys, partition=0, first=0):
    for n, key in enumerate(keys, first):
        envelope = Envelope(str(n), "work", key, "tid", None, 0, b"12345")
        lanes.add(partition, n, Delivery("q", envelope, 1, 1, False, None))
    return lanes


def take(lanes, now=1, max_count=99, max_bytes=999):
    return lanes.take(max_count, max_bytes, now)


def numbers(deliveries):
    return [int(delivery.envelope.id) for delivery in deliveries]


def ack(lanes, delivery):
    lanes.remove(lanes.settle(Ack(delivery), 1))


def test_only_the_head_of_each_key_is_delivered_and_keyless_messages_wait_for_nothing():
    lanes = fill(Lanes(), ["a", "a", "b", None, None])
    taken = take(lanes)
    assert numbers(taken) == [0, 2, 3, 4]
    assert take(lanes) == []
    ack(lanes, taken[0])
    assert numbers(take(lanes)) == [1]


def test_taking_stops_at_the_count_or_at_the_byte_limit():
    lanes = fill(Lanes(), "abcdef")
    assert numbers(take(lanes, max_count=2)) == [0, 1]
    assert numbers(take(lanes, max_bytes=6)) == [2, 3]
    assert numbers(take(lanes, max_bytes=1)) == [4]


def test_a_retry_keeps_its_key_waiting_and_is_never_early():
    lanes = fill(Lanes(), "aa")
    (first,) = take(lanes)
    assert lanes.settle(RetryLater(first, 10), now=5) is None
    assert (take(lanes, now=14.9), lanes.next_due) == ([], 15)
    assert not lanes.is_busy(0)
    assert (lanes.has_work(0, by=14), lanes.has_work(0, by=15)) == (False, True)
    (retry,) = take(lanes, now=15)
    assert (retry.envelope, retry.attempt, retry.crashes) == (first.envelope, 2, 0)


def test_a_released_message_stays_at_the_head_at_no_cost():
    lanes = fill(Lanes(), "aa")
    (first,) = take(lanes)
    lanes.settle(Release(first), 1)
    (again,) = take(lanes)
    assert (numbers([again]), again.attempt, again.crashes, again.redelivered) == ([0], 1, 1, True)


def test_a_dead_letter_holds_its_key_until_it_is_stored():
    lanes = fill(Lanes(), "aa")
    entry = lanes.settle(Dead(take(lanes)[0], "error", "", 1), 1)
    assert (take(lanes), lanes.is_busy(0)) == ([], True)
    lanes.remove(entry)
    assert numbers(take(lanes)) == [1]


def test_a_repeated_outcome_changes_nothing():
    lanes = fill(Lanes(), "aa")
    (first,) = take(lanes)
    lanes.settle(RetryLater(first, 0), 1)
    (second,) = take(lanes)
    assert lanes.settle(Ack(first), 1) is None
    ack(lanes, second)
    assert lanes.settle(Ack(second), 1) is None
    assert numbers(take(lanes)) == [1]


def test_a_revoked_partition_is_forgotten_and_others_are_not():
    lanes = fill(fill(Lanes(), "aab"), "c", partition=1, first=3)
    running, waiting = take(lanes, max_count=2)
    lanes.settle(RetryLater(waiting, 10), 1)
    assert lanes.revoke(0) == [running]
    assert (lanes.next_due, list(lanes.entries(0))) == (math.inf, [])
    assert numbers(take(lanes, now=99)) == [3]


def test_a_partition_that_comes_back_waits_for_the_call_that_still_runs():
    lanes = fill(Lanes(), "a")
    (lost,) = take(lanes)
    lanes.revoke(0)
    fill(lanes, "a")
    assert take(lanes) == []
    assert lanes.settle(Ack(lost), 1) is None
    assert numbers(take(lanes)) == [0]


@given(st.text("abc", max_size=12), st.data())
def test_each_key_finishes_in_order_whatever_happens(keys, data):
    lanes, out, done = fill(Lanes(), keys), [], []
    for setback in data.draw(st.lists(st.sampled_from([RetryLater, Release, None]))) + [None] * len(
        keys
    ):
        out += take(lanes)
        assert len({delivery.envelope.key for delivery in out}) == len(out)
        if out:
            delivery = out.pop(data.draw(st.integers(0, len(out) - 1)))
            if setback:
                lanes.settle(setback(delivery, 0), 1)
            else:
                ack(lanes, delivery)
                done += numbers([delivery])
    assert sorted(done, key=keys.__getitem__) == sorted(range(len(keys)), key=keys.__getitem__)
