"""A lone send goes out from the caller's own thread, with the same guarantees as any other."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from postroad.client import direct_sends
from tests.support.direct import WARM_UP, done, warm_up
from tests.support.scenario import Changed
from tests.support.waiting import TIMEOUT, auntil, until

pytestmark = pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis", "kafka")

_HOLD_UP_DIRECT_SENDS = """
    CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF starts_with(current_query(), 'CALL postroad.send_task') THEN
            PERFORM pg_advisory_xact_lock(1);
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER hold_up BEFORE INSERT ON postroad.messages EXECUTE FUNCTION hold_up()
"""


def test_blocking_and_async_sends_become_direct_and_are_stored_once(site):
    blocking = warm_up(site, lambda: site.work.enqueue(1))
    awaited = warm_up(site, lambda: asyncio.run(site.work.aenqueue(2)))
    site.burst()
    assert sorted(site.done()) == [1] * blocking + [2] * awaited


def test_keys_keep_their_order_when_the_ways_of_sending_alternate(site):
    site.deploy(key="key", groups={"a": {}})

    async def send_together(numbers):
        await asyncio.gather(*(site.work.aenqueue(n, "k") for n in numbers))

    for n in range(0, 100, 10):
        site.app.publish(Changed(1_000 + n, "k"))
        warm_up(site, lambda: site.work.enqueue(WARM_UP, "k"))
        site.work.enqueue(n, "k")
        with site.app.batch():
            site.work.enqueue(n + 1, "k")
        site.work.enqueue(n + 2, "k", pad="x" * 20_000)
        asyncio.run(send_together(range(n + 3, n + 10)))
    site.burst()
    assert [n for n in site.done(queue="shop.work") if n != WARM_UP] == list(range(100))
    assert site.done(queue="shop.a") == list(range(1_000, 1_100, 10))


def test_a_direct_send_keeps_its_delay_and_its_priority(site, backend):
    site.deploy(priority="normal")
    warm_up(site, lambda: site.work.using(priority="high").enqueue(WARM_UP))
    if backend != "kafka":  # Its delayed sends are never direct.
        warm_up(site, lambda: site.work.using(delay="1h").enqueue(1))
    site.work.using(delay="1h").enqueue(2)
    site.work.enqueue(3)
    until(lambda: site.stats().priorities["normal"] == 1)
    site.burst()
    assert done(site) == [3]


@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_direct_send_is_filed_under_its_tenant(site):
    site.deploy(tenant="key")
    sent = warm_up(site, lambda: site.work.enqueue(1, "acme"))
    assert site.json("queues")[0]["tenants"] == {"acme": sent}
    site.burst()
    assert site.done() == [1] * sent


def test_an_event_is_not_sent_before_its_subscription_exists(site):
    site.deploy(groups={"a": {}})
    warm_up(site)
    site.app.publish(Changed(1))
    site.app.publish(Changed(2))
    site.burst()
    assert sorted(done(site)) == [1, 2]


def test_a_send_after_the_queue_was_removed_makes_it_again(site):
    site.deploy(send_timeout=TIMEOUT)
    warm_up(site)
    site.json("remove", "shop.work", "--yes")
    site.work.enqueue(1)
    assert [queue["name"] for queue in site.json("queues")] == ["shop.work"]
    site.burst()
    assert done(site) == [1]


def test_a_refused_send_raises_and_later_ones_are_direct_again(site, rig):
    warm_up(site)
    buffer = site.app._registry.producer().buffer
    buffer.timeout = 2
    with rig.refusing_writes(), pytest.raises(rig.refusals):
        site.work.enqueue(1)
    buffer.timeout = TIMEOUT
    warm_up(site)
    site.work.enqueue(2)
    site.burst()
    assert 2 in site.done()


@pytest.mark.needs(remote=True)
def test_a_cut_between_sends_repeats_nothing(site, rig):
    site.deploy(url=rig.proxied_url)
    for n in range(2):
        warm_up(site)
        rig.proxy.cut()
        site.work.enqueue(n)
    site.deploy()
    site.burst()
    assert sorted(done(site)) == [0, 1]


@pytest.mark.needs(remote=True)
def test_a_send_on_a_silent_connection_is_made_again_on_another(site, rig):
    site.deploy(url=rig.proxied_url, send_timeout=TIMEOUT)
    warm_up(site)
    rig.proxy.black_hole()
    site.work.enqueue(1)
    site.deploy()
    site.burst()
    assert done(site) == [1]


@pytest.mark.needs(remote=True)
def test_a_direct_send_that_gets_no_answer_raises(site, rig):
    site.deploy(url=rig.proxied_url)
    warm_up(site)
    site.app._registry.producer().buffer.timeout = 1
    rig.proxy.black_hole(new_ones_too=True)
    started = time.monotonic()
    with pytest.raises(TimeoutError, match="may still have been stored"):
        site.work.enqueue(1)
    assert time.monotonic() - started >= 1
    rig.proxy.close()


def test_a_cancelled_send_does_not_answer_for_the_next_one(site, rig):
    async def start_and_cancel():
        sending = asyncio.create_task(site.work.aenqueue(WARM_UP))
        await asyncio.sleep(0)
        sending.cancel()
        with suppress(asyncio.CancelledError):
            await sending

    warm_up(site)
    asyncio.run(start_and_cancel())
    site.app._registry.producer().buffer.timeout = 2
    with rig.refusing_writes(), pytest.raises(rig.refusals):
        site.work.enqueue(1)


@pytest.mark.on("postgres")
def test_an_interrupted_send_that_the_server_still_runs_is_not_overtaken(site, rig):
    def waiting():
        ours = "wait_event_type = 'Lock' AND datname = current_database()"
        return len(rig.query(f"SELECT 1 FROM pg_stat_activity WHERE {ours}"))

    async def send_and_cancel():
        sending = asyncio.create_task(site.work.aenqueue(1))
        await auntil(waiting)
        sending.cancel()
        await asyncio.wait([sending])

    site.deploy(concurrency=1, send_timeout=TIMEOUT)
    warm_up(site)
    rig.query(_HOLD_UP_DIRECT_SENDS)
    with ThreadPoolExecutor() as pool, rig.connect() as db:
        db.execute("SELECT pg_advisory_xact_lock(1)")
        asyncio.run(send_and_cancel())
        later = pool.submit(site.work.enqueue, 2)
        until(lambda: later.done() or waiting() == 2)
    later.result()
    until(lambda: not waiting())
    site.burst()
    assert done(site) in ([1, 2], [2])


def test_a_blocking_send_goes_past_an_async_one_whose_loop_it_blocks(site):
    async def send_both():
        first = asyncio.create_task(site.work.aenqueue(1))
        await asyncio.sleep(0)
        site.work.enqueue(2)
        await first

    warm_up(site)
    asyncio.run(send_both())
    site.burst()
    assert sorted(done(site)) == [1, 2]


def test_many_threads_each_get_their_messages_stored_once_and_in_order(site):
    def send(thread):
        for n in range(thread * 100, thread * 100 + 40):
            site.work.enqueue(n, f"k{thread}")

    site.deploy(key="key")
    warm_up(site, lambda: site.work.enqueue(WARM_UP, "k0"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(4)))
    site.burst()
    assert sorted(done(site), key=lambda n: n // 100) == [n for n in range(400) if n % 100 < 40]


def test_a_signal_handler_can_send_and_fork_during_a_direct_send(site):
    sender = site.script("""
from tests.support.direct import WARM_UP, is_direct
from tests.support.waiting import until

def warm_up():
    until(lambda: is_direct(scenario.app, lambda: scenario.work.enqueue(WARM_UP)))

def interrupt(*_):
    scenario.work.enqueue(1)
    if not (child := os.fork()):
        warm_up()
        scenario.work.enqueue(2)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def signal_at_the_write(frame, event, function):
    name = function.__name__ if event == "c_call" else ""
    if name in ("execute", "sendall", "poll", "flush") and direct._in_use.locked():
        sys.setprofile(None)
        interrupted.append(True)
        signal.raise_signal(signal.SIGALRM)

import sys
interrupted, direct = [], scenario.app._registry.connection().direct
signal.signal(signal.SIGALRM, interrupt)
warm_up()
sys.setprofile(signal_at_the_write)
while not interrupted:
    scenario.work.enqueue(WARM_UP)
scenario.work.enqueue(3)
""")
    assert sender.wait() == 0
    site.burst()
    assert sorted(done(site)) == [1, 2, 3]


@pytest.mark.on("postgres")
def test_the_connection_closes_when_sends_become_rare(site, rig, monkeypatch):
    sessions = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'CALL postroad.send_task%%'"
    sessions += " AND datname = current_database()"
    warm_up(site)
    direct = site.app._registry.connection().direct
    monkeypatch.setattr(direct_sends, "_CHECK_INTERVAL", 0.01)
    assert rig.query(sessions)
    direct._opener.wake_threadsafe()
    until(lambda: not rig.query(sessions))
