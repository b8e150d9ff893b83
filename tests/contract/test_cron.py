import time
from datetime import datetime
from itertools import pairwise

import pytest

from postroad.ports.store import TICKS
from postroad.runtime import io_thread
from tests.support.waiting import until

EVERY_SECOND = "* * * * * *"

SKEWED_WORKER = """
real = time.time
time.time = lambda: real() + {skew}

async def main():
    async with scenario.app.running():
        await asyncio.sleep(200)

asyncio.run(main())
"""


@pytest.fixture
def site(site):
    site.use_store()
    return site


def tick_of(run):
    return datetime.fromisoformat(run.id.split(":", 2)[2]).timestamp()


def ticks(site):
    return list(map(tick_of, site.runs()))


def test_five_workers_with_skewed_clocks_send_one_message_a_tick(site):
    site.deploy(cron="*/2 * * * * *")
    for skew in (-3, -0.7, 0, 0.7, 3):
        site.script(SKEWED_WORKER.format(skew=skew))
    site.wait_started(6)
    seen = ticks(site)
    assert len(set(seen)) == len(seen)
    assert max(seen) <= time.time() + 3


def test_no_tick_is_skipped_or_early(site):
    def has_no_gap():
        """A tick that was due before the last one ran may have passed in a stall: downtime."""
        runs = sorted(site.runs(), key=tick_of)
        return all(tick_of(later) - 3 <= run.at for run, later in pairwise(runs))

    site.deploy(cron="*/3 * * * * *")
    site.worker("--processes", "2")
    runs = site.wait_started(4)
    until(has_no_gap)
    assert len(set(map(tick_of, runs))) == len(runs)
    assert all(run.at >= tick_of(run) and tick_of(run) % 3 == 0 for run in runs)


def test_downtime_is_made_up_for_once(site):
    def made_up():
        return sum(sent_until < tick <= stopped_at + 4 for tick in ticks(site))

    site.deploy(cron=EVERY_SECOND)
    worker = site.worker()
    site.wait_started()
    assert worker.stop() == 0
    stopped_at, store = time.time(), site.app._registry.connections().store
    sent_until = float(io_thread.run(store.marks(TICKS)).values["shop.work"])
    until(lambda: time.time() > stopped_at + 4)
    site.worker()
    until(lambda: made_up() and max(ticks(site)) > stopped_at + 4)
    assert made_up() == 1


def test_a_tick_that_is_sent_twice_runs_once_and_a_new_schedule_has_missed_nothing(site):
    site.deploy(cron="0 0 29 2 *")
    for _ in range(2):
        site.work.using(id="cron:shop.work:2028-02-29T00:00:00Z").enqueue()
        site.work.using(id="mine").enqueue(1)
    site.burst()
    assert sorted(site.done()) == [0, 1, 1]
