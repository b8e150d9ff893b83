"""The blob cleaner, where SQS hides dead letters or its counts lag."""

import asyncio
import itertools
import threading
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from postroad.backends.sqs.broker import SQSBroker
from postroad.runtime import io_thread
from postroad.worker.maintenance import blob_cleaner
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from tests.support.sqs_boundary import aws_fixture  # noqa: F401

pytestmark = pytest.mark.on("sqs")

LARGE = "x" * 300_000


def cleaner(site):
    connections = site.app._registry.connections()
    return BlobCleaner(connections, connections.blobs)


def test_cleaners_that_start_together_keep_the_blobs_of_dead_letters(site, aws, tmp_path):
    def receive(request, forward):
        """The two cleaners make their first receives at the same time."""
        is_first = next(receives) < 2
        if is_first:
            barrier.wait(30)
        response = forward(request)
        if is_first:
            barrier.wait(30)
        return response

    async def sweep_twice():
        await asyncio.gather(*(cleaner(site).sweep(time.time() + 2 * 86_400) for _ in range(2)))

    site.deploy(blobs=str(tmp_path / "blobs"))
    for n in range(12):
        site.work.enqueue(n, script=["reject:no"], pad=LARGE)
    site.burst()
    barrier, receives = threading.Barrier(2), itertools.count()
    aws.hooks["ReceiveMessage"] = receive
    io_thread.run(sweep_twice())
    assert len(list(tmp_path.rglob("body"))) == 12


def test_a_count_that_lags_does_not_cost_a_message_its_blob(site, aws, tmp_path, monkeypatch):
    def lagging(request, forward):
        attributes = forward(request)["Attributes"]
        first_read.append(time.monotonic())
        is_stale = time.monotonic() < first_read[0] + 1
        return {"Attributes": dict.fromkeys(attributes, "0") if is_stale else attributes}

    monkeypatch.setattr(SQSBroker, "features", replace(SQSBroker.features, count_lag=1))
    monkeypatch.setattr(
        blob_cleaner, "time", SimpleNamespace(time=lambda: time.time() + 2 * 86_400)
    )
    site.deploy(blobs=str(tmp_path / "blobs"))
    site.work.enqueue(1, pad=LARGE)
    first_read = []
    aws.hooks["GetQueueAttributes"] = lagging
    io_thread.run(cleaner(site).step())
    assert first_read
    assert len(list(tmp_path.rglob("body"))) == 1
