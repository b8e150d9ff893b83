"""`expires`: dropping a message that is too old to be worth starting."""

import time
from collections.abc import Callable

from postroad.core.envelope import expires_at
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue


class ExpiryGate:
    """Drops expired jobs. It sets `expires_at` on the others, which is checked as they start."""

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return has_headers or queue.options.expires is not None

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        now, epoch, fresh = time.monotonic(), time.time() - time.monotonic(), []
        # An old message must not count as expired if its work is done, or if it is a workflow that
        # has begun. Only later gates can tell that, so the executor drops such a job instead.
        may_drop = not (queue.options.once or queue.options.is_workflow)
        for job in jobs:
            job.expires_at = expires_at(job.delivery.envelope, queue.options.expires) - epoch
            if may_drop and job.expires_at < now:
                job.drop("expired")
            else:
                fresh.append(job)
        proceed(fresh)
