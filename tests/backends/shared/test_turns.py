"""How credit is divided among sub-queues, against sub-queues that are only counters."""

from collections import Counter
from itertools import pairwise

import pytest

from postroad.backends.sub_queues.turns import Turns


def serve(turns, backlogs, count, calls, most=None):
    """The names in the order of delivery. A sub-queue in `most` gives only so many at a time."""
    order = []
    for _ in range(calls):
        asked = turns.divide(count)
        assert sum(asked.values()) in (0, count)
        taken = {
            name: min(n, backlogs[name], (most or {}).get(name, n)) for name, n in asked.items()
        }
        backlogs.subtract(taken)
        turns.record(
            taken, [name for name, n in asked.items() if taken[name] < n and not backlogs[name]]
        )
        order += Counter(taken).elements()
    return order


def levels():
    return Turns([["high"], ["normal"], ["low"]])


@pytest.mark.parametrize("busy", [["high", "normal", "low"], ["high", "low"], ["normal", "low"]])
def test_one_turn_at_a_time_goes_to_the_highest_level_and_starves_none(busy):
    order = serve(levels(), Counter(dict.fromkeys(busy, 10_000)), count=1, calls=1_000)
    assert order.count(busy[0]) >= 0.9 * len(order) >= 300
    for name in busy:
        turns = [-1, *(at for at, each in enumerate(order) if each == name), len(order)]
        assert max(after - before for before, after in pairwise(turns)) <= 25


def test_a_level_that_delivers_slowly_keeps_its_share():
    backlogs = Counter(high=10**6, normal=10**6, low=10**6)
    order = serve(levels(), backlogs, count=1_000, calls=1_000, most={"high": 10})
    assert 0.89 < order.count("high") / len(order) < 0.91


def test_a_trickle_of_high_messages_leaves_the_rest_of_the_credit_to_lower_levels():
    turns, backlogs, order = levels(), Counter(low=10**6), []
    for _ in range(30):
        backlogs["high"] += 1
        order += serve(turns, backlogs, count=100, calls=1)
    assert order.count("high") >= 25
    assert order.count("low") >= 900


def test_an_idle_level_may_be_passed_over_until_it_gives_a_message():
    turns = levels()
    serve(turns, Counter(low=10**6), count=100, calls=2)
    turns.pass_over_idle()
    assert turns.divide(100) == {"low": 100}
    turns.record({"high": 1, "low": 100}, [])
    turns.pass_over_idle()
    assert turns.divide(100) == {"high": 95, "low": 5}


@pytest.mark.parametrize("count", [1, 10, 100])
def test_a_level_keeps_its_share_while_its_only_tenant_is_often_skipped(count):
    turns, order = levels(), []
    for _ in range(1_000):
        while not turns.are_all_empty:
            turns.record({}, turns.divide(count), has_skipped=True)
        turns.start_round()
        order += serve(turns, Counter(high=9, low=9), count, calls=2, most={"high": 1, "low": 1})
    assert 0.04 < order.count("low") / len(order) < 0.06


@pytest.mark.parametrize("count", [1, 2, 100])
def test_the_sub_queues_of_one_level_share_its_turns_equally(count):
    backlogs = Counter(a=10**6, b=10**6, d=10**6)
    served = Counter(serve(Turns([["a", "b", "c", "d"]]), backlogs, count, calls=600))
    assert served.keys() == {"a", "b", "d"}
    assert min(served.values()) >= 0.95 * max(served.values())
