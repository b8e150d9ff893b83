import time
from datetime import UTC, datetime

import pytest

from tests.support.scenario import Changed, Removed
from tests.support.waiting import until


def now():
    return datetime.now(UTC).isoformat()


def test_each_subscription_gets_every_event(site):
    site.deploy(groups={"a": {}, "b": {"ordered": False}})
    receipts = [site.app.publish(Changed(n, f"k{n}")) for n in range(20)]
    site.burst("--processes", "2")
    for queue in ("shop.a", "shop.b"):
        assert sorted(run.id for run in site.runs(queue=queue)) == sorted(r.id for r in receipts)


@pytest.mark.needs(replay=True)
@pytest.mark.smoke
def test_a_new_subscription_starts_now_at_the_earliest_or_at_a_moment(site):
    site.app.publish(Changed(1, "k"))
    between = now()
    site.app.publish(Removed(2, "k"))
    site.deploy(groups={"now": {}, "all": {"start": "earliest"}, "some": {"start": between}})
    site.burst()
    site.app.publish(Changed(3, "k"))
    site.burst()
    assert site.done(queue="shop.now") == [3]
    assert site.done(queue="shop.all") == [1, 2, 3]
    assert site.done(queue="shop.some") == [2, 3]


@pytest.mark.needs(replay=True)
def test_history_comes_before_live_events_for_each_key(site):
    with site.app.batch():
        for n in range(4_500):
            site.app.publish(Changed(n, f"k{n % 50}"))
    live = site.script("""
n = 4_500
while not (scenario.folder / "gate-enough").exists():
    scenario.app.publish(Changed(n, f"k{n % 50}"))
    print(n)
    n += 1
    time.sleep(0.002)
""")
    until(lambda: live.log)
    site.worker("--processes", "2", kind="async", groups={"late": {"start": "earliest"}})
    site.wait_started(100)
    site.open("enough")
    assert live.wait() == 0
    everything = range(int(live.log.split()[-1]) + 1)
    site.wait_done(everything)
    runs = site.runs()
    for k in range(50):  # Events at the seam may repeat.
        assert list(dict.fromkeys(r.n for r in runs if r.key == f"k{k}")) == list(everything[k::50])


@pytest.mark.needs(replay=True)
def test_replay_appends_a_stretch_of_the_log_under_the_same_ids(site):
    site.deploy(groups={"a": {}, "b": {}})
    site.app.publish(Changed(1, "k"))
    since = now()
    second, third = site.app.publish(Changed(2, "k")), site.app.publish(Removed(3, "k"))
    end = now()
    site.app.publish(Changed(4, "k"))
    site.burst()
    assert site.json("replay", "shop.a", "--since", since, "--until", end)["count"] == 2
    site.burst()
    assert site.done(queue="shop.a") == [1, 2, 3, 4, 2, 3]
    assert [run.id for run in site.runs(queue="shop.a")[4:]] == [second.id, third.id]
    assert site.done(queue="shop.b") == [1, 2, 3, 4]
    assert site.json("replay", "shop.b", "--since", "earliest")["count"] == 4


@pytest.mark.needs(copies_events=True)
def test_an_offline_subscription_misses_nothing_when_the_log_expires(site):
    sender = site.script("""
@event("short.lived", retention=1)
@dataclass
class ShortLived:
    n: int

scenario.app.on(ShortLived)(print)
for n in range(5):
    scenario.app.publish(ShortLived(n))
""")
    assert sender.wait() == 0
    expired_at = time.time() + 1
    until(lambda: time.time() > expired_at)
    site.burst()  # Each worker cleans up as it starts.
    assert site.stats("shop.short.lived").ready == 5
