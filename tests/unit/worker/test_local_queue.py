import math

from postroad.core.envelope import Delivery, Envelope
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue


def test_one_slow_call_does_not_make_a_queue_of_quick_ones_look_slow(app):
    @app.task
    def work(): ...

    queue = LocalQueue(work._handler, work._handler.options, None, lambda delay: None)
    envelope = Envelope("id", "work", None, "tid", None, 1e9, b"{}")
    slow, quick = (
        Job(Delivery(queue.name, envelope, 1, 0, False, n), 0, math.inf, print) for n in range(2)
    )
    queue.hold([slow, quick])
    slow.started_at = 10
    assert queue.time_without_progress([slow], now=70) == 60
    quick.started_at, quick.ended_at, quick.duration = 68, 69, 1
    queue.drop([quick])
    assert queue.time_without_progress([slow], now=70) == 1
