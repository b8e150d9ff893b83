"""Workers and senders of the first release, taken from git history, run beside today's."""

import pytest

from postroad import use_tid
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import read_heartbeats
from tests.admin.shop import Shop
from tests.support.processes import POSTROAD, ROOT
from tests.support.releases import unpack_release
from tests.support.waiting import until

RELEASE = "e0d7994"
ROUND = 30
"""How many numbers a sender sends in one round. Each goes out in four ways."""

SENDER = """
import postroad
print(postroad.__file__)
for start in {starts}:
    while not (scenario.folder / f"gate-{{start}}").exists():
        time.sleep(0.02)
    for n in range(start, start + {size}):
        script = ["fail:1"] if n % 10 == 0 else []
        scenario.work.enqueue(n, f"task-{{n % 3}}", tuple(script))
        app.publish(Changed(n, f"event-{{n % 3}}", script))
        with ledger.connect(scenario._database) as db, app.transaction(db):
            scenario.work.enqueue(n, f"committed-task-{{n % 3}}")
            app.publish(Removed(n, f"committed-event-{{n % 3}}"))
    print("sent", start, "onwards")
"""
WAYS = ("task", "event", "committed-task", "committed-event")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return unpack_release(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis", "kafka")
@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
def test_nothing_is_lost_or_reordered_while_the_workers_are_replaced(site, release, direction):
    """Senders of both versions take turns with the same keys, through the whole deploy."""
    site.use_store(transactional=True)
    site.deploy(key="key", kind="async", groups={"a": {}})
    sources = [release, ROOT / "src"][:: 1 if direction == "upgrade" else -1]
    outgoing, incoming = ({"PYTHONPATH": str(source)} for source in sources)
    total = 6 * ROUND

    def start_worker(env):
        worker = site.spawn([*POSTROAD, "worker", "tests.support.scenario:app"], env)
        until(lambda: worker.consumers or not worker.is_running())
        assert worker.consumers, worker.log
        return worker

    def send_a_round_from_each(first):
        for sender, start in zip(senders, (first, first + ROUND), strict=True):
            site.open(start)
            until(lambda s=sender, n=start: f"sent {n} onwards" in s.log or not s.is_running())
            assert f"sent {start} onwards" in sender.log

    def wait_for(count):
        expected = {(f"{way}-{n % 3}", n) for way in WAYS for n in range(count)}
        until(lambda: {(run.key, run.n) for run in site.runs(ok=True)} == expected)

    first_worker = start_worker(outgoing)  # This version creates the tables and the queues.
    senders = [
        site.script(SENDER.format(starts=range(first, total, 2 * ROUND), size=ROUND), env)
        for first, env in ((0, outgoing), (ROUND, incoming))
    ]
    send_a_round_from_each(0)
    wait_for(2 * ROUND)
    second_worker = start_worker(incoming)
    send_a_round_from_each(2 * ROUND)
    assert first_worker.stop() == 0
    send_a_round_from_each(4 * ROUND)
    wait_for(total)
    assert second_worker.stop() == 0

    for sender, source in zip(senders, sources, strict=True):
        assert (sender.wait(), str(source) in sender.log) == (0, True)
    for n in range(3):
        site.assert_key_order(key=f"task-{n}")
        site.assert_key_order(key=f"event-{n}")
        # A relay that is stopped between its send and its delete sends those messages again.
        site.assert_none_finished_early([f"committed-task-{n}", f"committed-event-{n}"])
    assert site.dead() == site.dead("shop.a") == []


@pytest.mark.on("sqlite", "postgres")
def test_a_sender_of_the_release_does_not_turn_a_subscriptions_order_off(site, release):
    """On Redis it does, as docs/deploying.md says, since it runs scripts of its own there."""
    site.deploy(groups={"a": {}})
    site.worker()
    code = "for n in range(5): app.publish(Changed(n, 'k', [f'sleep:{(5 - n) / 20}']))"
    sender = site.script(code, {"PYTHONPATH": str(release)}, groups={"a": {"ordered": False}})
    assert sender.wait() == 0
    site.wait_done(range(5))
    site.assert_key_order()


@pytest.mark.on("sqlite", "postgres", "redis")
def test_messages_that_the_release_stored_take_turns_once_they_have_tenants(site, release):
    code = "for n, pad in enumerate('aaaaab'): scenario.work.enqueue(n, pad=pad)"
    assert site.script(code, {"PYTHONPATH": str(release)}).wait() == 0
    site.deploy(tenant="pad", concurrency=1, prefetch=1)
    site.burst()
    assert site.done() == [0, 5, 1, 2, 3, 4]


@pytest.mark.on("sqlite", "postgres", "redis")
def test_dead_letters_are_looked_up_whichever_version_wrote_or_deleted_them(site, release):
    site.deploy(key="key")
    old, new = {"PYTHONPATH": str(release)}, {}

    def dead_letter(numbers, env):
        code = (
            f"for n in {numbers}: scenario.work.using(id=f'id{{n}}').enqueue(n, 'k', ['reject:x'])"
        )
        assert site.script(code, env).wait() == 0
        worker = site.spawn([*POSTROAD, "worker", "tests.support.scenario:app", "--burst"], env)
        assert worker.wait() == 0

    def found(*selectors):
        return [each["id"] for each in site.json("dead", "list", "shop.work", *selectors)]

    dead_letter([1, 2], old)  # The release creates the tables.
    assert found("id2") == ["id2"]
    dead_letter([3], old)
    dead_letter([4], new)
    assert site.cli("dead", "purge", "shop.work", "id1", "--yes", env=old).returncode == 0
    assert found("--key", "k") == ["id2", "id3", "id4"]


@pytest.mark.on("sqlite")
def test_the_releases_tools_read_the_history_and_heartbeats_of_workflows(site, release):
    shop = Shop(site)
    with use_tid("flow"):
        shop.charge.enqueue(1).cancel()
        receipt = shop.pay.enqueue([2])
        shop.charge.using(expires=0.001).enqueue(4)
    shop.finish(receipt)

    def has_read_both():
        trace = site.cli("trace", "flow", env={"PYTHONPATH": str(release)})
        assert trace.returncode == 0, trace.stderr
        heartbeats = io_thread.run(read_heartbeats(shop.connections.store))
        if not any(each.queues["shop.order.pay"].totals.count("suspended") for each in heartbeats):
            return False
        queues = site.cli("queues", env={"PYTHONPATH": str(release)})
        assert queues.returncode == 0, queues.stderr
        return trace.stdout.count("  returned  ") == 4

    with use_tid("flow"):
        shop.pay.enqueue([3])
    shop.work_until(has_read_both)


@pytest.mark.on("sqlite", "rabbitmq")
def test_a_released_worker_handles_a_message_with_headers_and_keeps_them(site, release):
    site.deploy(headers={"locale": "fr"}, attempts=2)
    site.work.enqueue(1)
    site.work.enqueue(2, script=["fail_until:mended"])
    site.deploy(attempts=2)
    command = [*POSTROAD, "worker", "tests.support.scenario:app", "--burst"]
    assert site.spawn(command, {"PYTHONPATH": str(release)}).wait() == 0
    assert site.done() == [1]
    site.open("mended")
    site.json("dead", "redrive", "shop.work", "--all")
    site.burst()
    assert site.runs(n=2, ok=True)[0].headers == {"locale": "fr"}
