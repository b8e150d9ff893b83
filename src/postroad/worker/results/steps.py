"""Storing and sending the new steps of workflow runs: parts 1 to 3 of `core.results.workflows`."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from postroad.client.producer import Producer
from postroad.client.results.store import Change, Updated
from postroad.core.envelope import Outgoing
from postroad.core.errors import QueueFull, SendTimeout, Unavailable
from postroad.core.results import workflows
from postroad.core.results.workflows import Run
from postroad.core.retry import after_failure, wait_for_room
from postroad.core.text import summarise
from postroad.telemetry.logs import log_message
from postroad.worker.job import Job, Tracking
from postroad.worker.local_queue import LocalQueue


async def send_steps(
    producer: Producer,
    jobs: Sequence[Job],
    queues: Mapping[str, LocalQueue],
    follow_up: Callable[[Updated], None],
) -> None:
    """Store each job's run and its new steps, and then send the steps.

    If sending fails, the job's run is dropped, and the job is retried or dead-lettered.
    """
    if not jobs:
        return
    store = producer.results.store
    runs = [(job, each, each.run) for job in jobs if (each := job.tracking) and each.run]
    recorded = await store.update(
        [
            (tracking.send.name, partial(workflows.record_run, tracking.owner, run))
            for _, tracking, run in runs
        ],
        guesses={tracking.send.name: tracking.record for _, tracking, _ in runs},
    )
    follow_up(recorded)
    runs = [(job, tracking, run) for job, tracking, run in runs if _refresh(tracking, recorded)]

    changes = [change for _, _, run in runs for change in _step_changes(run)]
    steps = await store.update(changes, guesses={name: None for name, _ in changes})
    follow_up(steps)

    sending = (producer.send_steps(_messages(run, steps)) for _, _, run in runs)
    errors = await asyncio.gather(*sending, return_exceptions=True)
    for (job, tracking, _), error in zip(runs, errors, strict=True):
        if error is not None:
            tracking.run, job.error_summary = None, summarise(error)
            text = f"Its steps could not be sent: {job.error_summary}"
            log_message(logging.WARNING, job.delivery, text)
            if isinstance(error, QueueFull | SendTimeout | Unavailable):
                job.outcome = wait_for_room(job.delivery)
            else:
                job.outcome = after_failure(job.delivery, queues[job.delivery.queue].options, error)


def _refresh(tracking: Tracking, recorded: Updated) -> bool:
    """Give `tracking` its updated record. Return False instead if the job has lost its claim."""
    record = recorded[tracking.send.name]
    if record is None or not record.is_owned_by(tracking.owner):
        return False
    tracking.record = record
    return True


def _step_changes(run: Run) -> list[Change]:
    cancelled_at = run.workflow.cancelled_at or 0
    return [
        (each.send.name, partial(workflows.record_step, each, each.step.position < cancelled_at))
        for each in run.unsent
    ]


def _messages(run: Run, steps: Updated) -> list[Outgoing]:
    return [
        each.message
        for each in run.unsent
        if (record := steps[each.send.name]) and workflows.must_send(each, record)
    ]
