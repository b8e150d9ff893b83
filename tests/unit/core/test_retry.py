from hypothesis import given
from hypothesis import strategies as st

from postroad.core.options import Options, TaskOptions, read_options
from postroad.core.prefetch import prefetch_depth
from postroad.core.retry import backoff


def test_the_default_backoff_doubles_from_a_second_to_an_hour():
    waits = [backoff(attempt, Options(), jitter=0) for attempt in (1, 2, 3, 12, 13, 10_000)]
    assert waits == [1, 2, 4, 2_048, 3_600, 3_600]


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_jitter_adds_at_most_a_quarter(attempt, jitter):
    plain = backoff(attempt, Options(), 0)
    assert plain <= backoff(attempt, Options(), jitter) <= plain * 1.25


def test_one_backoff_bound_moves_the_default_of_the_other():
    assert read_options({"max_backoff": 0.1}, TaskOptions).min_backoff == 0.1
    assert read_options({"min_backoff": "2h"}, TaskOptions).max_backoff == 7_200


def test_prefetch_follows_handler_time():
    depths = [prefetch_depth(Options(), seconds) for seconds in (None, 60, 1, 0.01, 0)]
    assert depths == [10, 10, 11, 110, 2_000]
    assert prefetch_depth(Options(prefetch=3), 0) == 3
    assert prefetch_depth(Options(concurrency=5_000), 0) == 5_000
