from datetime import datetime
from itertools import pairwise

import pytest

from postroad.core.schedule import CronSchedule

SPRING, AUTUMN = "2026-03-28T12:00+01:00", "2026-10-24T12:00+02:00"


def ticks(expression, start, days, step):
    """As a worker that looks every `step` seconds would send them."""
    schedule = CronSchedule(expression, "Europe/Berlin")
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
    assert CronSchedule("30 2 * * *", "Europe/Berlin").next_after(second_pass) == tomorrow


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * MON-SUN", "0 9 * * 0-6"),
        ("0 9 * * 6-0", "0 9 * * 6,7"),
        ("0 9 * * fri-mon", "0 9 * * 5,6,0,1"),
        ("0 9 * * MON-SUN/2", "0 9 * * 1,3,5,0"),
        ("0 9 * * SUN-SUN", "0 9 * * 0"),
        ("0 9 * * monday,Friday", "0 9 * * 1,5"),
        ("0 9 * * FRI#2", "0 9 * * 5#2"),
        ("0 9 1 NOV-February *", "0 9 1 1,2,11,12 *"),
        ("0 0 22-2 ? * MON", "0 0,1,2,22,23 * * 1"),
        ("@hourly", "0 * * * *"),
        (" @Daily\n", "0 0 * * *"),
        ("@weekly", "0 0 * * SUN"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 JAN *"),
    ],
)
def test_the_forms_of_other_crons(written, meant):
    assert list(ticks(written, AUTUMN, 400, 86_400)) == list(ticks(meant, AUTUMN, 400, 86_400))
    assert CronSchedule(written).fingerprint() == CronSchedule(meant).fingerprint()


@pytest.mark.parametrize("expression", ["@reboot", "0 9 * * 9-1", "0 30-2 * * *", "", "0 9 * * X"])
def test_what_is_no_schedule_is_refused(expression):
    with pytest.raises(ValueError, match=r"is not a schedule.*@daily"):
        CronSchedule(expression)


def test_a_fingerprint_changes_with_any_field_or_the_zone_and_not_with_the_release():
    others = ["1 3 * * *", "0 9 * * *", "0 3 1 * *", "0 3 * 1 *", "0 3 * * 1", "1 0 3 * * *"]
    schedules = [
        *map(CronSchedule, ["0 3 * * *", *others]),
        CronSchedule("0 3 * * *", "Europe/London"),
    ]
    assert len({schedule.fingerprint() for schedule in schedules}) == len(schedules)
    assert (
        CronSchedule("0 3 * * *", "UTC").fingerprint()
        == schedules[0].fingerprint()
        == "13e1e39d664ee723"
    )
