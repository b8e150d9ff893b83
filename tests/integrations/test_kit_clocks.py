"""The kit under freezegun and time-machine, with a clock that stands still."""

import asyncio
from contextlib import ExitStack
from datetime import UTC, date, datetime, timedelta

import freezegun
import pytest
import time_machine

from postroad import Breaker, current, sleep
from postroad.testing import Kit

PAST, FUTURE = datetime(2020, 1, 2, tzinfo=UTC), datetime(2040, 1, 2, tzinfo=UTC)


def freeze(at):
    return freezegun.freeze_time(at)


def travel(at):
    return time_machine.travel(at, tick=False)


@pytest.fixture(
    params=[(freeze, PAST, True), (freeze, FUTURE, False), (travel, PAST, False)],
    ids=["freezegun in the kit", "freezegun around it", "time-machine"],
)
def frozen(request):
    """The kit, the frozen time, and a function that moves the clock."""
    stop_clock, at, is_inside = request.param
    with ExitStack() as stack:
        kit = is_inside and stack.enter_context(Kit())
        clock = stack.enter_context(stop_clock(at))
        yield kit or stack.enter_context(Kit()), at, clock.move_to


@pytest.mark.parametrize("inline", [False, True])
def test_every_kind_of_wait_is_skipped(app, frozen, inline):
    kit, at, _ = frozen
    seen = []

    @app.task(breaker=Breaker(1, "1m"), rate="1/m")
    async def flaky(day: date, moment: datetime) -> None:
        await asyncio.sleep(0.001)
        if current().attempt < 3:
            raise KeyError
        seen.append((day, moment, datetime.now(UTC), current().published_at))

    @app.task(debounce="10s", key="user")
    def index(user: int, n: int) -> None:
        seen.append(n)

    @app.workflow
    def flow() -> str:
        sleep(86_400.1)
        return "woke"

    flaky.using(delay="1h").enqueue(datetime.now(UTC).date(), datetime.now(UTC))
    index.enqueue(1, 1), index.enqueue(1, 2)
    index.using(expires="1s").enqueue(2, 3)
    receipt = flow.enqueue()
    kit.drain(inline=inline)
    assert seen == [2, (at.date(), at, at, at)]
    assert (receipt.result(), kit.dead()) == ("woke", [])


def test_moving_the_clock_makes_messages_due(app, frozen):
    kit, at, move_to = frozen
    seen = []
    note = app.task("note")(lambda: seen.append(datetime.now(UTC)))
    note.using(at=datetime.now(UTC) + timedelta(hours=2)).enqueue()
    kit.drain(skip="1h")
    assert seen == []
    move_to(later := at + timedelta(hours=1))
    kit.drain(skip=0)
    assert seen == [later]


def test_skipping_exactly_a_delay_is_enough(app, frozen):
    kit, *_ = frozen
    seen = []
    note = app.task("note")(lambda delay: seen.append(delay))
    for delay in (60.1, 60.2, 60.3, 60.4):  # Some of them round up when added to the time.
        note.using(delay=delay).enqueue(delay)
        kit.drain(skip=delay)
        assert seen.pop() == delay


def test_a_handlers_timeout_still_fires(app, frozen):
    kit, *_ = frozen

    @app.task(timeout=0.05, attempts=1)
    async def hang():
        await asyncio.Event().wait()

    hang.enqueue()
    kit.drain()
    assert "past its timeout" in kit.dead()[0].error
