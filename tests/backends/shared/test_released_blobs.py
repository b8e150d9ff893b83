"""The blobs of messages that an operator deletes, in a queue that is never empty."""

import json

import pytest

from postroad.admin import dead_letters
from postroad.runtime import io_thread
from tests.contract.test_blobs import DAYS, LARGE, bodies, sweep


@pytest.fixture
def operate(site, tmp_path):
    root = tmp_path / "blobs"
    site.deploy(blobs=str(root), attempts=1)
    return lambda *args, **options: site.json(*args, env={"POSTROAD_BLOBS": str(root)}, **options)


def keep_busy(site):
    site.work.using(delay="100d").enqueue(0, pad=LARGE)


def make_dead_letters(site, *numbers):
    for n in numbers:
        site.work.enqueue(n, script=["fail_until:fixed"], pad=LARGE)
    site.burst()
    return [
        letter["id"] for letter in sorted(site.dead(), key=lambda letter: letter["published_at"])
    ]


def test_deleted_messages_free_their_blobs_and_no_others(site, operate, tmp_path):
    deleted, _ = make_dead_letters(site, 1, 2)
    site.work.enqueue(3, pad=LARGE)
    operate("purge", "shop.work", "--yes")
    operate("dead", "purge", "shop.work", deleted, "--yes")
    keep_busy(site)
    sweep(site, after=13 * DAYS)
    assert len(bodies(tmp_path)) == 4
    # The purge released the other letter's blob too, and the cleaner has withdrawn that.
    assert len({mark.parent for mark in tmp_path.rglob("released-*")}) == 2
    sweep(site, after=15 * DAYS)
    assert sorted(json.loads(body.read_bytes())["n"] for body in bodies(tmp_path)) == [0, 2]


@pytest.mark.on("sqlite")
def test_an_edited_dead_letter_frees_its_old_blob(site, operate, tmp_path):
    make_dead_letters(site, 1)
    connections, queue = site.app._registry.connections(), site.work._handler.spec
    edit = dead_letters.redrive_edited(connections, queue, dead_letters.Selection(), b'{"n": 1}')
    assert io_thread.run(edit) == 1
    site.burst()
    keep_busy(site)
    sweep(site, after=15 * DAYS)
    assert [json.loads(body.read_bytes())["n"] for body in bodies(tmp_path)] == [0]


@pytest.mark.on("sqlite")
def test_a_copy_of_a_deleted_dead_letter_keeps_the_blob_while_it_waits(site, operate):
    make_dead_letters(site, 1)
    operate("enqueue", "shop.work", "--file", "-", stdin=json.dumps(site.dead()).encode())
    operate("dead", "purge", "shop.work", "--all", "--yes")
    sweep(site, after=30 * DAYS)
    site.open("fixed")
    site.burst()
    assert site.done() == [1]
