"""Calling a handler whose message has a record: running a workflow, and encoding a return value."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from postroad.client.producer import Producer
from postroad.client.results.values import needs_blob, store_value
from postroad.client.results.workflow_run import WorkflowRun
from postroad.core.errors import InvalidPayload, InvalidResult, Unavailable
from postroad.core.handler import Handler, TaskHandler
from postroad.core.message import running_workflow
from postroad.core.results.record import Result, Start, step_names
from postroad.runtime import io_thread
from postroad.runtime.threads import run_blocking
from postroad.worker.job import Job, Tracking

_CANCELLATION_CHECK_INTERVAL = 0.1


class TrackedCall:
    """Fills in a job's `Tracking`, in whichever process makes the call."""

    def __init__(self, handler: Handler, producer: Callable[[], Producer]) -> None:
        self._handler = handler
        self._get_producer = producer

    @cached_property
    def _producer(self) -> Producer:
        return self._get_producer()

    def keep(self, tracking: Tracking, value: Any) -> None:
        self._store(tracking, *self._encode(value))

    async def keep_async(self, tracking: Tracking, value: Any) -> None:
        body, headers = self._encode(value)
        if needs_blob(self._producer.connections.blobs, body):
            await run_blocking(self._store, tracking, body, headers)
        else:
            self._store(tracking, body, headers)

    def run_workflow(self, job: Job, tracking: Tracking) -> None:
        """Call the workflow's function. Middleware sees a suspension as a normal return."""
        record, name, producer = tracking.record, tracking.send.name, self._producer
        assert record is not None
        assert record.workflow is not None
        steps, tracking.steps = tracking.steps, None
        if steps is None:
            steps = _read_steps(job, producer, step_names(name, record.send, record.workflow.steps))
        call = WorkflowRun(producer, name, record, steps)
        token = running_workflow.set(call)
        value, error, has_returned = None, None, False
        try:
            value, has_returned = self._handler.call(job.message._payload), True
        except BaseException as raised:
            error = raised
        finally:
            running_workflow.reset(token)
        run, error = call.replay.finish(error)
        if run and record.workflow.start is None:
            run.start = self._start_of(job, tracking)
        tracking.run = run
        if error is not None:
            raise error
        if has_returned and run and run.wait is None and run.workflow.cancelled_at is None:
            self.keep(tracking, value)

    def _start_of(self, job: Job, tracking: Tracking) -> Start:
        envelope, send = job.delivery.envelope, tracking.send
        blobs = self._producer.connections.blobs
        arguments = store_value(blobs, send.queue, send.name, job.message._body, envelope.headers)
        return Start(envelope.name, envelope.tid, envelope.parent_id, arguments)

    def _encode(self, value: Any) -> tuple[bytes, dict[str, str]]:
        assert isinstance(self._handler, TaskHandler)
        headers: dict[str, str] = {}
        limit = self._producer.connections.value_limit
        try:
            return self._handler.result_codec.encode(value, limit, headers), headers
        except (InvalidPayload, ValueError) as error:
            raise InvalidResult(str(error).replace("Cannot send", "Cannot keep", 1)) from None

    def _store(self, tracking: Tracking, body: bytes, headers: dict[str, str]) -> None:
        blobs, send = self._producer.connections.blobs, tracking.send
        tracking.value = store_value(blobs, send.queue, send.name, body, headers)


def _read_steps(job: Job, producer: Producer, names: list[str]) -> list[Result | None]:
    """Read the steps' records. An outage of the store delays the run instead of failing it."""
    reading: Future[list[Result | None]] = io_thread.submit(producer.results.waiter.read(names))
    while not reading.done():
        io_thread.wait(reading, _CANCELLATION_CHECK_INTERVAL)
        if job.message.cancelled:
            reading.cancel()
            raise Unavailable("The workflow's steps could not be read from the store in time.")
    return reading.result()
