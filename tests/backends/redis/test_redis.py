"""What can go wrong on one Redis server, with real workers."""

import time

import pytest

from postroad import QueueFull
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.specs import EventSpec, QueueSpec
from postroad.ports.store import LAST_REPORTS, USUAL_TIMES, WORKERS
from postroad.runtime import io_thread
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("redis")

WORK = "postroad:{shop.work}"


def script_calls(rig):
    stats = rig.ask("INFO", "commandstats")
    return sum(stats.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("eval", "evalsha"))


def restart_empty(rig):
    rig.ask("FLUSHALL")
    with rig.crashed():
        pass


def test_what_is_sent_to_an_emptied_server_before_the_worker_is_back_is_handled(site, rig):
    site.work.enqueue(0)
    worker = site.worker(groups={"a": {}})  # The sender knows nothing of this subscription.
    site.wait_done([0])
    worker.freeze()
    restart_empty(rig)
    site.work.enqueue(1)
    site.app.publish(Changed(2, "k"))
    worker.thaw()
    site.wait_done([1, 2])
    site.app.publish(Changed(3, "k"))
    site.wait_done([3])
    assert site.done(queue="shop.a") == [2, 3]
    assert "lost its data, so shop.a is subscribed again" in worker.log


def test_a_sender_declares_its_own_subscriptions_again_on_an_emptied_server(site, rig):
    site.deploy(groups={"a": {}})
    site.app.publish(Changed(1, "k"))
    restart_empty(rig)
    site.app.publish(Changed(2, "k"))
    site.burst()
    assert site.done() == [2]


def test_a_stream_deleted_by_hand_gets_its_group_back(site, rig):
    site.work.enqueue(1, script=["wait:go"])
    worker = site.worker()
    site.wait_started()
    rig.ask("DEL", f"{WORK}:back")
    site.work.enqueue(2)
    site.open("go")
    site.wait_done([1, 2])
    assert "The queue shop.work was deleted" in worker.log
    site.burst()


def test_a_key_goes_on_when_its_first_message_is_deleted_with_a_stream(site, rig):
    site.deploy(key="key")
    site.work.enqueue(1, key="retried", script=["retry:3600"])
    site.work.enqueue(2, key="retried")
    site.burst()
    site.work.enqueue(3, key="stranded")
    site.work.enqueue(4, key="stranded")
    rig.ask("DEL", f"{WORK}:back")
    site.burst()
    assert site.done() == [4]


def test_a_full_server_refuses_sends_while_workers_start_and_drain_it(site, rig):
    site.deploy(key="key", groups={"a": {}})
    for n, script in enumerate([["fail:1"], ["reject:no"], []]):
        site.work.enqueue(n, key="k", script=script)
    with rig.refusing_writes():
        with pytest.raises(QueueFull, match="maxmemory"):
            site.work.enqueue(3)
        with pytest.raises(QueueFull, match="maxmemory"):
            site.app.publish(Changed(4))
        site.burst()
        assert (site.done(), site.stats().dead) == ([0, 2], 1)


def test_a_full_server_drains_although_its_subscribers_enqueue_tasks(site, rig):
    site.deploy(groups={"a": {"attempts": 1}})
    with site.app.batch():
        for n in range(0, 100, 2):
            site.app.publish(Changed(n, script=["enqueue"]))
    with rig.refusing_writes():
        site.burst()
        with pytest.raises(QueueFull, match="maxmemory"):
            site.work.enqueue(100)
    assert sorted(site.done()) == list(range(100))


def test_a_full_server_takes_only_what_handlers_send_in_key_order_and_within_a_limit(site, rig):
    broker = site.app._registry.connection().broker

    def send(*messages):
        queue = QueueSpec("a.q", ordered=True)
        envelopes = [
            Envelope("id", "q", key, "tid", parent, 1e9, b"{}") for key, parent in messages
        ]
        return list(io_thread.run(broker.send([Outgoing(queue, each) for each in envelopes])))

    with rig.refusing_writes():
        assert send(("a", None), ("a", "parent"), ("b", "parent"), (None, None)) == [0, 1, 3]
    rig.ask("SETRANGE", "ballast", 17 * 2**20, "x")
    with rig.refusing_writes(), pytest.raises(QueueFull, match="maxmemory"):
        send(("c", "parent"))
    assert rig.ask("XLEN", "postroad:{a.q}:back") == 1


@pytest.mark.parametrize("isolate", [False, True])
def test_a_send_that_the_broker_has_no_room_for_costs_no_attempt(site, rig, isolate):
    site.deploy(key="key", attempts=1, breaker=[1, 3600], isolate=isolate)
    site.work.enqueue(1, key="k", script=["enqueue"])
    site.work.enqueue(3, key="k")
    rig.ask("SETRANGE", "ballast", 17 * 2**20, "x")
    with rig.refusing_writes():
        site.worker()
        first, second, *_ = site.wait_started(2)
    site.wait_done([1, 2, 3])
    assert (first.error, second.n) == ("QueueFull", 1)
    assert second.at - first.ended >= 1
    assert {run.attempt for run in site.runs()} == {1}
    assert site.done(key="k") == [1, 3]


def test_a_send_past_max_depth_costs_an_attempt(site):
    site.deploy(attempts=1)
    site.work.using(delay="1h").enqueue(0)
    site.work.enqueue(1, script=["enqueue"])
    site.worker(max_depth=1)
    assert "max_depth=1" in until(site.dead)[0]["error"]


def test_keys_are_kept_when_senders_gain_a_key_before_the_workers(site):
    site.worker()
    site.deploy(key="key")
    for n in range(5):
        site.work.enqueue(n, key="k", script=["wait:go"])
    site.work.enqueue(5, key="other")
    site.wait_done([5])
    assert [run.n for run in site.runs(key="k")] in ([], [0])
    site.open("go")
    site.wait_done(range(5))
    site.assert_key_order(key="k")


def test_a_sender_does_not_turn_off_the_order_that_a_worker_declared(site, rig):
    site.worker(groups={"a": {}})
    site.deploy(groups={"a": {"ordered": False}})
    for n in range(3):
        site.app.publish(Changed(n, "k", ["wait:go"]))
    assert rig.ask("XLEN", "postroad:{shop.a}:parked") == 2
    site.open("go")
    site.wait_done(range(3))
    site.assert_key_order()


def test_only_a_worker_shortens_the_retention_of_an_event_with_subscribers(site, rig):
    broker = site.app._registry.connection().broker

    def declare(retention, **options):
        queue = QueueSpec("a.q", (EventSpec("e", "t", retention=retention),))
        io_thread.run(broker.declare([queue], **options))

    def publish(retention):
        envelope = Envelope("id", "e", None, "tid", None, 1e9, b"{}")
        io_thread.run(broker.send([Outgoing(EventSpec("e", "t", retention=retention), envelope)]))
        return int(rig.ask("HGET", "postroad:{topic:t}:retention", "e")) / 1000

    assert [publish(20), publish(10)] == [20, 10]
    declare(60)
    declare(10, by_sender=True)
    assert [publish(10), publish(90)] == [60, 90]
    declare(10)
    assert publish(10) == 10


def test_handled_messages_and_dead_consumers_leave_nothing_behind(site, rig):
    site.deploy(key="key")
    site.burst()
    when_empty = set(rig.ask("KEYS", "*"))
    with site.app.batch():
        for n in range(200):
            site.work.enqueue(n, key=f"k{n % 20}", script=["wait:go", f"fail:{n % 2}"])
    doomed = site.worker(lease=1)
    site.wait_started()
    doomed.kill()
    site.open("go")
    site.burst()
    assert set(site.done()) == set(range(200))
    streams = [f"{WORK}:{part}" for part in ("front", "back", "parked", "delayed")]
    reports = (f"marks:{kind}" for kind in (WORKERS, LAST_REPORTS, USUAL_TIMES))
    expiring = tuple(f"postroad:{{:store}}:{name}" for name in ("history", *reports))
    left = {key for key in rig.ask("KEYS", "*") if not key.startswith(expiring)}
    assert left == when_empty | set(streams)
    assert [rig.ask("XLEN", stream) for stream in streams] == [0] * 4
    assert [rig.ask("XINFO CONSUMERS", each, "workers") for each in streams[:2]] == [[], []]
    site.json("remove", "shop.work", "--yes")
    assert rig.ask("KEYS", f"{WORK}*") == []


def test_the_log_shrinks_and_an_offline_subscription_misses_nothing(site, rig):
    sender = site.script("""
@event("short.lived", retention=1)
@dataclass
class ShortLived:
    n: int

scenario.app.on(ShortLived)(print)
with scenario.app.batch():
    for n in range(12_000):
        scenario.app.publish(ShortLived(n))
""")
    assert sender.wait() == 0
    site.app.publish(Changed(1))
    broker, log = site.app._registry.connection().broker, "postroad:{topic:short.lived}:log"
    until(lambda: io_thread.run(broker.prune()) or rig.ask("XLEN", log) == 0)
    assert site.stats("shop.short.lived").ready == 12_000
    assert rig.ask("XLEN", "postroad:{topic:thing}:log") == 1


def test_a_foreign_entry_is_handled_and_keeps_its_id_between_attempts(site, rig):
    site.worker()
    rig.ask("XADD", f"{WORK}:back", "*", "body", '{"n": 1, "tid": "afar", "script": ["fail:1"]}')
    rig.ask("XADD", f"{WORK}:back", "*", "n", "one")
    site.wait_done([1])
    first, second = site.runs()
    assert (second.id, second.tid, second.attempt) == (first.id, "afar", 2)
    assert until(site.dead)[0]["payload"] == {"n": "one"}


def test_sending_and_consuming_go_on_when_the_scripts_are_flushed(site, rig):
    worker = site.worker()
    site.work.enqueue(1)
    site.wait_done([1])
    rig.ask("SCRIPT", "FLUSH")
    site.work.enqueue(2)
    site.wait_done([2])
    assert site.done() == [1, 2]
    assert "has dropped its cached scripts" in worker.log


def test_an_idle_worker_checks_all_its_queues_at_once(site, rig):
    site.worker(groups={f"g{n}": {} for n in range(200)})
    until(lambda: site.stats().consumers == 1)

    def is_quiet():
        before = script_calls(rig)
        time.sleep(2)  # The span that is sampled.
        return 0 < script_calls(rig) - before < 10

    until(is_quiet)


def test_a_newer_layout_is_refused(site, rig):
    site.work.enqueue(1)
    rig.ask("HSET", "postroad:{:catalog}", "layout", 2)
    with pytest.raises(ValueError, match=r"layout 2.*Upgrade Postroad"):
        site.work.enqueue(2)
    worker = site.worker(wait=False)
    assert worker.wait() != 0
    assert "Upgrade Postroad" in worker.log
    assert rig.ask("XLEN", f"{WORK}:back") == 1
