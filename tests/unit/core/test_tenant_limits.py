from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from postroad.core.tenant_limits import TenantLimits, ask

ONE_SLOT = TenantLimits(concurrency=1, interval=0, lease=30)
REQUESTS = st.tuples(
    st.sampled_from("abc"), st.integers(0, 3), st.integers(0, 5), st.floats(0, 0.5)
)
"""A worker, how many of its calls have ended, how many more it wants, and the time that passes."""


@given(st.lists(REQUESTS, max_size=40))
def test_workers_together_never_exceed_either_limit(requests):
    limits = TenantLimits(concurrency=3, interval=0.05, lease=30)
    state, now, running, starts = None, 1e9, dict.fromkeys("abc", 0), []
    for worker, ended, wanted, seconds in requests:
        now += seconds
        running[worker] = max(running[worker] - ended, 0)
        state, grant = ask(limits, worker, running[worker], wanted, state, now)
        running[worker] += grant.count
        starts += [now + grant.wait + place * 0.05 for place in range(grant.count)]
        assert sum(running.values()) <= 3
        assert grant.count == wanted or grant.retry_in > 0
    assert all(later - earlier > 0.0499 for earlier, later in pairwise(starts))


def test_a_slot_lapses_with_its_lease_unless_it_is_renewed():
    state, _ = ask(ONE_SLOT, "a", 0, 1, None, now=100)
    assert ask(ONE_SLOT, "b", 0, 1, state, now=129)[1].count == 0
    assert ask(ONE_SLOT, "b", 0, 1, state, now=130)[1].count == 1
    renewed, _ = ask(ONE_SLOT, "a", 1, 0, state, now=110)
    assert ask(ONE_SLOT, "b", 0, 1, renewed, now=130)[1].count == 0


def test_a_request_whose_answer_was_lost_can_be_repeated():
    state, _ = ask(ONE_SLOT, "a", 0, 1, None, now=100)
    assert ask(ONE_SLOT, "a", 0, 1, state, now=101)[1].count == 1


def test_a_worker_that_has_waited_gets_the_slot_before_its_holder_does_again():
    state, _ = ask(ONE_SLOT, "a", 0, 1, None, now=100)
    state, _ = ask(ONE_SLOT, "b", 0, 1, state, now=100)
    state, again = ask(ONE_SLOT, "a", 0, 1, state, now=101.5)
    assert (again.count, ask(ONE_SLOT, "b", 0, 1, state, now=101.6)[1].count) == (0, 1)
