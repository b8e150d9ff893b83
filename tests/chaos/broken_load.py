"""`feature_load` on a Postroad with the defect that the plan names, for the checker to find."""

import asyncio
import threading
from functools import partial

from postroad.client.results.follow_up import FollowUp
from postroad.core.outcomes import Ack
from postroad.core.results import transitions, upkeep
from postroad.worker.results.finalizer import ResultFinalizer
from tests.chaos.feature_load import app, main
from tests.chaos.load import PLAN

__all__ = ["app"]

WINDOW = 0.5
"""Seconds in which a kill does harm. It is long, so that a few kills are enough."""


def ack_before_storing():
    """Breaks guarantee 13: a task's result is stored only after its message has been acked."""
    finalize = ResultFinalizer.finalize

    def finalize_late(self, job, proceed):
        if job.tracking and not job.tracking.send.is_workflow and isinstance(job.outcome, Ack):
            threading.Timer(WINDOW, finalize, [self, job, lambda _: None]).start()
            proceed(job)
        else:
            finalize(self, job, proceed)

    ResultFinalizer.finalize = finalize_late


def ignore_recorded_ends():
    """Breaks guarantee 13: a task that has ended runs if its message arrives."""
    claim = transitions.claim

    def claim_afresh(send, owner, attempt, crashes, lease, record, now):
        if record and record.has_ended and not send.is_workflow:
            record = None
        return claim(send, owner, attempt, crashes, lease, record, now)

    transitions.claim = claim_afresh


def clear_follow_ups_first():
    """Breaks guarantee 14: a follow-up, such as waking a workflow, is cleared before it is done."""
    run = FollowUp.run

    async def clear_and_run(self, records):
        await self._store.update(
            (name, partial(upkeep.finish_follow_up, record)) for name, record in records.items()
        )
        await asyncio.sleep(WINDOW)
        await run(self, records)

    FollowUp.run = clear_and_run


if __name__ == "__main__":
    main()
else:
    globals()[PLAN["defect"]]()
