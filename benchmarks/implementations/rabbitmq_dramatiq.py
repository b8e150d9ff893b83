"""Dramatiq: one thread, prefetch 500, a quorum queue, confirmed sends."""

import os
import threading

os.environ["dramatiq_queue_prefetch"] = "500"  # noqa: SIM112 (read at its import)

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.runner import PAD, URL, on_handled


class QuorumBroker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name):
        return super()._build_queue_arguments(queue_name) | {"x-queue-type": "quorum"}


broker = QuorumBroker(url=URL, confirm_delivery=True)
dramatiq.set_broker(broker)


@dramatiq.actor(actor_name="count")
def count(n, pad):
    on_handled(n)


def send_singly(numbers):
    for n in numbers:
        count.send(n, PAD)


send_in_bulk = send_singly  # It has no other way.


def drain():
    broker.emit_after("process_boot")
    dramatiq.Worker(broker, worker_threads=1).start()
    threading.Event().wait()
