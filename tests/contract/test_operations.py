"""What an operator does, through the command line."""

import json
import time

import pytest

from tests.support.processes import POSTROAD
from tests.support.scenario import Changed, Removed
from tests.support.waiting import until


def test_queues_counts_what_the_broker_can_tell(site, rig):
    started_at = time.time()
    site.deploy(concurrency=2, prefetch=2)
    site.work.enqueue(0, script=["reject:no"])
    site.burst()
    site.work.using(delay="1h").enqueue(1)
    for n in range(2, 7):
        site.work.enqueue(n, script=["wait:never"])
    site.worker()
    site.wait_started(3)
    expected = {"name": "shop.work", "ready": 3, "unacked": 2, "delayed": 1, "dead": 1}
    expected |= {"consumers": 1} | dict.fromkeys(rig.unknown_stats)
    until(lambda: site.stats().consumers == expected["consumers"] and site.stats().ready == 3)
    (queue,) = site.json("queues")
    assert {field: queue[field] for field in expected} == expected
    if "oldest_age" not in rig.unknown_stats:
        assert 0 < queue["oldest_age"] <= time.time() - started_at


def test_dead_letters_are_selected_by_id_or_error(site):
    site.deploy(attempts=1)
    ids = [site.work.enqueue(n, script=["fail_until:fixed"]).id for n in range(4)]
    site.burst()
    site.open("fixed")
    assert [d["id"] for d in site.json("dead", "show", "shop.work", ids[2])] == [ids[2]]
    assert site.json("dead", "redrive", "shop.work", ids[0])["count"] == 1
    assert site.json("dead", "redrive", "shop.work", "--error", "1 FAILS")["count"] == 1
    assert site.json("dead", "purge", "shop.work", ids[2], "--yes")["count"] == 1
    site.burst()
    assert {(run.id, run.attempt) for run in site.runs(ok=True)} == {(ids[0], 1), (ids[1], 1)}
    assert [letter["id"] for letter in site.dead()] == [ids[3]]


def test_redriving_while_a_worker_fails_them_again_comes_to_an_end(site):
    site.deploy(kind="async")
    with site.app.batch():
        for n in range(1_200):
            site.work.enqueue(n, script=["reject:no"])
    site.worker()
    until(lambda: site.stats().dead == 1_200)
    assert site.json("dead", "redrive", "shop.work", "--all")["count"] == 1_200
    until(lambda: len(site.runs()) == 2_400 and site.stats().dead == 1_200)
    assert site.json("dead", "purge", "shop.work", "--all", "--yes")["count"] == 1_200
    assert site.dead() == []


def test_edited_dead_letters_can_be_fed_back_to_their_queue_alone(site):
    site.deploy(groups={"a": {}, "b": {}})
    sent = [
        site.app.publish(cls(n, "k", ["reject:no"])) for n, cls in enumerate([Changed, Removed])
    ]
    site.burst()
    letters = site.dead("shop.a")
    for letter in letters:
        letter["payload"]["script"] = []
    site.json("enqueue", "shop.a", "--file", "-", stdin=json.dumps(letters, indent=2).encode())
    site.burst()
    assert [(run.queue, run.name, run.key, run.tid) for run in site.runs(ok=True)] == [
        ("shop.a", "thing.changed", "k", sent[0].tid),
        ("shop.a", "thing.removed", "k", sent[1].tid),
    ]


def test_the_command_line_sends_with_the_declared_key(site):
    site.deploy(key="key", groups={"a": {}})
    site.burst()
    site.json("enqueue", "shop.work", '{"n": 1, "key": "x"}')
    site.json("publish", "thing.changed", '{"n": 2, "key": "y"}')
    site.burst()
    assert {(run.n, run.key) for run in site.runs(ok=True)} == {(1, "x"), (2, "y")}
    if site.rig.features.replay:
        assert site.json("replay", "shop.a", "--since", "1h")["count"] == 1


def test_purge_deletes_what_waits_and_frees_its_keys(site):
    site.deploy(key="key")
    for n in range(6):
        site.work.enqueue(n, key=f"k{n % 2}")
    assert site.json("purge", "shop.work", "--yes")["count"] == 6
    site.work.enqueue(6, key="k0")
    site.burst()
    assert site.done() == [6]


def test_remove_ends_a_subscription(site):
    site.deploy(groups={"a": {}, "b": {}})
    site.app.publish(Changed(1, "k", ["reject:no"]))
    site.burst()
    site.json("remove", "shop.a", "--yes")
    site.deploy()
    site.app.publish(Changed(2, "k"))
    assert [queue["name"] for queue in site.json("queues")] == ["shop.b", "shop.work"]
    site.deploy(groups={"a": {}, "b": {}})
    site.burst()
    assert [(run.queue, run.n) for run in site.runs(ok=True)] == [("shop.b", 2)]
    assert site.dead("shop.a") == []


@pytest.mark.heavy
def test_the_demo_loses_nothing_and_leaves_nothing(site, rig):
    demo = site.spawn([*POSTROAD, "demo", "--broker", rig.url])
    assert demo.wait() == 0
    assert "is killed in mid-work" in demo.log
    assert "Nothing was lost" in demo.log
    assert site.json("queues") == []
