"""What a schedule makes of the stored time of its last tick, from one deploy to the next."""

import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from postroad import App, QueueFull
from postroad.admin import schedules
from postroad.ports.store import SCHEDULES, TICKS
from postroad.runtime import io_thread
from postroad.worker.maintenance.cron import CronScheduler
from tests.support.inline import ready, work_until
from tests.support.waiting import until

HOUR = 3_600
NOW = time.time()


def daily(hours_ago, weekdays="*"):
    return f"0 {datetime.fromtimestamp(NOW - hours_ago * HOUR, UTC).hour} * * {weekdays}"


class Deployments:
    """Successive versions of one app, on one broker."""

    def __init__(self, url):
        self._url = url

    def deploy(self, **options):
        """Run a version's scheduler until it has caught up. Returns how many ticks are queued."""
        self.app = app = App("shop", broker=self._url)
        app.task("report", **options)(lambda: None)
        self.store = app._registry.connections().store
        handlers = list(app._registry.handlers.values())
        scheduler = CronScheduler(app._registry.producer(), self.store, handlers)
        io_thread.run(scheduler.step())
        until(lambda: io_thread.run(scheduler.is_done()))
        io_thread.loop().call_soon_threadsafe(scheduler.cancel)
        return ready(app).get("shop.report", 0)

    def last_ran(self, hours_ago):
        io_thread.run(self.store.mark(TICKS, "shop.report", repr(NOW - hours_ago * HOUR)))


@pytest.fixture
def shop(tmp_path):
    return Deployments(f"sqlite:///{tmp_path}/app.db")


@pytest.mark.parametrize(
    ("hours_ago", "timezone"),
    [(4, "UTC"), (10, "Etc/GMT+6")],
    ids=["later-hour", "other-zone"],
)
def test_a_moved_schedule_does_not_run_again_at_the_deploy(shop, hours_ago, timezone):
    shop.deploy(cron=daily(10))
    shop.last_ran(hours_ago=10)
    assert shop.deploy(cron=daily(hours_ago), timezone=timezone) == 0


def test_a_rollback_is_a_change_too(shop):
    shop.deploy(cron=daily(4))
    shop.deploy(cron=daily(10))
    shop.last_ran(hours_ago=10)
    assert shop.deploy(cron=daily(4)) == 0


def test_a_schedule_that_was_removed_for_a_while_has_missed_nothing(shop):
    shop.deploy(cron=daily(4))
    shop.last_ran(hours_ago=100)
    shop.deploy()
    assert shop.deploy(cron=daily(4)) == 0


def test_downtime_is_still_made_up_for_after_a_change_or_a_respelling(shop):
    shop.deploy(cron=daily(10))
    shop.deploy(cron=daily(4))
    shop.last_ran(hours_ago=10)
    assert shop.deploy(cron=daily(4, weekdays="*/1"), timezone="UTC") == 1


def test_a_time_stored_without_a_fingerprint_is_trusted(shop):
    shop.deploy(cron=daily(4))
    shop.last_ran(hours_ago=10)
    io_thread.run(shop.store.mark(SCHEDULES, "shop.report", None))
    assert shop.deploy(cron=daily(4)) == 1


def test_a_time_in_the_future_does_not_silence_a_schedule(shop):
    shop.deploy(cron=daily(4))
    shop.last_ran(hours_ago=-1_000)
    assert shop.deploy(cron=daily(4)) == 0
    assert float(io_thread.run(shop.store.marks(TICKS)).values["shop.report"]) <= time.time()


def test_a_refused_tick_holds_up_no_other_schedule_and_is_sent_in_the_end(app, monkeypatch):
    ran = []
    for name in ("first", "second"):
        app.task(name, cron="* * * * * *")(lambda name=name: ran.append(name))
    broker = app._registry.connection().broker
    send = broker.send

    async def refuse_first_for_a_while(messages):
        is_full = ran.count("second") < 2
        refused = {
            at: QueueFull("no room")
            for at, message in enumerate(messages)
            if is_full and message.destination.name == "shop.first"
        }
        await send([message for at, message in enumerate(messages) if at not in refused])
        return refused

    monkeypatch.setattr(broker, "send", refuse_first_for_a_while)
    work_until(app, lambda: "first" in ran)
    assert ran[:2] == ["second", "second"]


def listed(shop, *registries):
    page = schedules.read_page(shop.app._registry.connections(), registries, limit=10)
    return io_thread.run(page).schedules


def test_the_store_alone_tells_a_declared_schedule_with_its_ticks(shop):
    tick = datetime.fromtimestamp(NOW - 4 * HOUR, UTC).replace(minute=0, second=0, microsecond=0)
    shop.deploy(cron=daily(4))
    (fresh,) = listed(shop)
    assert (fresh.queue, fresh.name, fresh.when) == ("shop.report", None, f"{daily(4)} UTC")
    assert (fresh.next_tick, fresh.last_tick) == (tick + timedelta(days=1), None)
    shop.last_ran(hours_ago=10)
    assert listed(shop)[0].next_tick == tick
    assert shop.deploy(cron=daily(4)) == 1
    assert [(s.next_tick, s.last_tick) for s in listed(shop)] == [(fresh.next_tick, tick)]
    shop.deploy(every="90m")
    assert [(each.when, each.last_tick) for each in listed(shop)] == [("every 90m", tick)]
    shop.deploy()
    assert listed(shop) == []


def test_only_the_app_knows_the_next_tick_in_a_zone_without_a_name(shop):
    shop.deploy(cron="0 9 * * *", timezone=timezone(timedelta(hours=2)))
    assert [(s.when, s.next_tick) for s in listed(shop)] == [("0 9 * * * UTC+02:00", None)]
    assert listed(shop, shop.app._registry)[0].next_tick.hour == 7
