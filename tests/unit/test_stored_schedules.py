import asyncio
import time
from datetime import timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from postroad import current
from postroad.core.errors import ConfigError, InvalidPayload
from tests.support.inline import work_until
from tests.support.stored_schedules import saved, set_back


@pytest.fixture
def report(app):
    @app.task
    def report(customer: str, pad: str = ""): ...

    return report


def test_saving_again_keeps_the_next_tick_unless_the_timing_changes(report):
    report.schedule("acme", every="1h").save("a")
    set_back(report, 600)
    before = saved(report)["acme"]
    report.schedule("acme", every=3_600).save("a")
    assert saved(report)["acme"] == before

    asyncio.run(report.schedule("acme", every="1h").asave("b"))
    after = saved(report)["acme"]
    assert (after.next_tick, after.body) == (before.next_tick, '{"customer":"b"}')

    report.schedule("acme", every="2h").save("b")
    assert saved(report)["acme"].next_tick == pytest.approx(time.time() + 7_200, abs=60)

    report.schedule("acme", cron="0 9 * * *", timezone=ZoneInfo("Asia/Kolkata")).save("b")
    assert saved(report)["acme"].next_tick % 86_400 == 3.5 * 3_600

    for _ in range(2):
        asyncio.run(report.schedule("acme").adelete())
    assert saved(report) == {}


def test_after_downtime_a_scheduled_workflow_runs_once_and_keeps_its_rhythm(app):
    ids = []

    @app.task
    def double(n: int) -> int:
        return 2 * n

    @app.workflow("flow")
    def flow(n: int) -> int:
        ids.append(current().id)
        return double.enqueue(n).result()

    flow.schedule("acme", every="1h").save(21)
    next_tick = saved(flow)["acme"].next_tick
    set_back(flow, 5 * 3_600)
    work_until(app, lambda: ids and flow.receipt(ids[0]).status().state == "done")
    assert (len(set(ids)), flow.receipt(ids[0]).result()) == (1, 42)
    assert saved(flow)["acme"].next_tick == pytest.approx(next_tick, abs=0.01)


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda t: t.schedule("a").save("c"), ConfigError, "needs a time"),
        (lambda t: t.schedule("a", cron="@daily", every=5), ConfigError, "Give one"),
        (lambda t: t.schedule("a", cron="daily"), ConfigError, "not a schedule"),
        (lambda t: t.schedule("a", every=0.5), ConfigError, "every=0.5"),
        (lambda t: t.schedule("a", every=5, timezone="UTC"), ConfigError, "without cron"),
        (
            lambda t: t.schedule("a", cron="@daily", timezone=timezone(timedelta(hours=1))),
            ConfigError,
            "cannot be stored",
        ),
        (lambda t: t.schedule("", every=5), ConfigError, "a schedule's name"),
        (lambda t: t.using(delay=1).schedule("a", every=5), ConfigError, "Remove using"),
        (lambda t: t.schedule("a", every=5).save(), TypeError, "customer"),
        (lambda t: t.schedule("a", every=5).save("c", "x" * 2**19), InvalidPayload, "the limit"),
    ],
)
def test_a_bad_schedule_is_refused(report, action, error, text):
    with pytest.raises(error, match=text):
        action(report)
    assert saved(report) == {}
