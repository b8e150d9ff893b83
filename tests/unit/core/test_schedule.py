from datetime import datetime
from itertools import pairwise

import pytest

from postroad.core.schedule import Schedule

SPRING, AUTUMN = "2026-03-28T12:00+01:00", "2026-10-24T12:00+02:00"


def ticks(expression, start, days, step):
    """As a worker that looks every `step` seconds would send them."""
    schedule = Schedule(expression, "Europe/Berlin")
    sent_until = first = int(datetime.fromisoformat(start).timestamp())
    for now in range(first, first + days * 86_400, step):
        if (tick := schedule.next_after(sent_until)) <= now:
            sent_until = now
            yield tick


@pytest.mark.parametrize("start", [SPRING, AUTUMN])
@pytest.mark.parametrize("step", [600, 1_380])
def test_clock_changes_leave_no_gap_and_no_double(start, step):
    hourly = list(ticks("30 * * * *", start, 2, step))
    assert {after - before for before, after in pairwise(hourly)} == {3_600}
    daily = list(ticks("30 2 * * *", start, 3, step))
    assert [round((after - before) / 86_400) for before, after in pairwise(daily)] == [1, 1]


def test_the_repeated_hour_does_not_bring_back_a_tick():
    second_pass = datetime.fromisoformat("2026-10-25T02:10+01:00").timestamp()
    tomorrow = datetime.fromisoformat("2026-10-26T02:30+01:00").timestamp()
    assert Schedule("30 2 * * *", "Europe/Berlin").next_after(second_pass) == tomorrow
