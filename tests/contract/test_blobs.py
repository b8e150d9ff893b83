import json
import time

import pytest

from postroad.runtime import io_thread
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from tests.support.scenario import Changed
from tests.support.waiting import until

LARGE = "x" * 300_000
HOURS, DAYS = 3_600, 86_400


@pytest.fixture
def root(tmp_path):
    return tmp_path / "blobs"


def bodies(root):
    return list(root.rglob("body"))


def sweep(site, after):
    connections = site.app._registry.connections()
    io_thread.run(BlobCleaner(connections, connections.blobs).sweep(time.time() + after))


def test_a_large_body_travels_as_a_blob_and_goes_once_handled(site, root, kind):
    site.deploy(kind=kind, blobs=str(root))
    site.work.enqueue(1, pad="small")
    site.work.enqueue(2, pad="x" * 20 * 2**20)
    sweep(site, after=30 * DAYS)
    assert len(bodies(root)) == 1
    site.burst()
    assert sorted(site.done()) == [1, 2]
    sweep(site, after=2 * HOURS)
    assert bodies(root) == []


@pytest.mark.needs(replay=True)
def test_a_blob_stays_for_the_log_each_subscription_and_a_replay(site, root):
    site.deploy(blobs=str(root), groups={"a": {}, "b": {}})
    site.app.publish(Changed(1, "k", [f"pad:{LARGE}"]))
    site.burst("--only", "shop.a")
    sweep(site, after=8 * DAYS)
    site.burst()
    sweep(site, after=6 * DAYS)
    assert "POSTROAD_BLOBS" in site.cli("replay", "shop.a", "--since", "1h").stderr
    site.json("replay", "shop.a", "--since", "1h", env={"POSTROAD_BLOBS": str(root)})
    sweep(site, after=8 * DAYS)
    site.burst()
    assert site.done() == [1, 1, 1]
    sweep(site, after=8 * DAYS)
    assert bodies(root) == []


def test_a_blob_stays_for_a_dead_letter_which_can_be_fed_back(site, root):
    site.deploy(blobs=str(root), key="key", attempts=1)
    site.work.enqueue(1, key="k", script=["fail_until:fixed"], pad=LARGE)
    site.burst()
    sweep(site, after=30 * DAYS)
    site.open("fixed")
    site.json("enqueue", "shop.work", "--file", "-", stdin=json.dumps(site.dead()).encode())
    site.burst()
    assert [(run.n, run.key) for run in site.runs(ok=True)] == [(1, "k")]


@pytest.mark.needs(partitioned=False)
def test_the_blob_of_a_purged_message_goes_too(site, root):
    site.deploy(blobs=str(root))
    site.work.enqueue(1, pad=LARGE)
    site.json("purge", "shop.work", "--yes")
    sweep(site, after=2 * DAYS)
    assert bodies(root) == []


def test_once_tells_duplicates_among_blobs(site, root):
    site.use_store()
    site.deploy(blobs=str(root), once="n")
    for n in (1, 1, 2):
        site.work.enqueue(n, pad=LARGE)
    site.burst()
    assert sorted(site.done()) == [1, 2]


@pytest.mark.on("sqlite")
def test_a_worker_reads_only_intact_blobs_under_its_own_root(site, root, tmp_path):
    site.deploy(blobs=str(root))
    site.work.enqueue(1, pad=LARGE)
    (body,) = bodies(root)
    body.write_bytes(b'{"n": 666}')
    (tmp_path / "body").write_bytes(b"{}")
    empty_object = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"
    for address in ("../..", str(tmp_path), f"file://{tmp_path}", "queue/../../../"):
        reference = {"$postroad_blob": address, "sha256": empty_object, "size": 2, "fields": {}}
        site.send_raw(json.dumps(reference).encode())
    site.burst()
    errors = [letter["error"] for letter in site.dead()]
    assert sum("does not match its SHA-256" in error for error in errors) == 1
    assert sum("is not the address of a blob" in error for error in errors) == 4
    assert site.runs() == []


@pytest.mark.on("sqlite")
def test_a_worker_without_the_blob_root_says_so_and_loses_nothing(site, root):
    site.deploy(blobs=str(root), attempts=None)
    site.work.enqueue(1, pad=LARGE)
    worker = site.worker(blobs=None)
    until(lambda: "Set POSTROAD_BLOBS" in worker.log)
    worker.stop()
    site.burst()
    assert site.done() == [1]
