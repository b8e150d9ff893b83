"""Before an ack, recording that the queue no longer needs the message's blob."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from postroad.client.blobs import Blobs
from postroad.core.blob_refs import PREFIX
from postroad.core.outcomes import Ack
from postroad.runtime.threads import ThreadPool
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_MAX_THREADS = 32


class BlobFinalizer:
    """Marks a blob as handled by one queue. The blob cleaner deletes it once all queues have."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._threads = ThreadPool("postroad-blobs", _MAX_THREADS)

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return True

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        if isinstance(job.outcome, Ack) and job.delivery.envelope.body.startswith(PREFIX):
            with suppress(RuntimeError, MemoryError):  # No thread can be started.
                self._threads.submit(partial(self._mark_handled, job, proceed))
                return
        proceed(job)

    def close(self) -> None:
        self._threads.close()

    def _mark_handled(self, job: Job, proceed: Callable[[Job], None]) -> None:
        try:
            with suppress(Exception):  # Without the record, the blob is only kept for longer.
                self._blobs.mark_handled(job.delivery.envelope.body, job.delivery.queue)
        finally:
            proceed(job)
