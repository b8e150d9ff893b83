"""`expires`: dropping a message that is too old to be worth starting."""

import time
from collections.abc import Callable

from postroad.core.envelope import expires_at
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue


class ExpiryGate:
    """It also notes when the other jobs expire, so that the executor can check as they start."""

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return has_headers or queue.options.expires is not None

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        now, epoch, fresh = time.monotonic(), time.time() - time.monotonic(), []
        for job in jobs:
            job.expires_at = expires_at(job.delivery.envelope, queue.options.expires) - epoch
            # Only a workflow's start can expire, and it takes its record to tell that.
            if job.expires_at < now and not queue.handler.is_workflow:
                job.drop("expired")
            else:
                fresh.append(job)
        proceed(fresh)
