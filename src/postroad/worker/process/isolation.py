"""Finds out which message kills workers, by running each suspect alone in a child process."""

import logging
import threading
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from postroad.core.errors import WorkerKilled
from postroad.core.log import log
from postroad.core.outcomes import Outcome, Release
from postroad.core.retry import CONDEMN_AFTER
from postroad.core.rng import rng
from postroad.telemetry.logs import note
from postroad.worker.job import Job
from postroad.worker.process.launch import Child, Launch, describe_exit

_LINGER = 1.0
"""How long an idle child waits for more suspects, which tend to come in groups."""


class Isolator:
    """The worker keeps each delivery meanwhile, so only the child's death counts against it."""

    def __init__(
        self,
        launch: Launch | None,
        finish: Callable[[Job, Outcome], None],
        run_here: Callable[[Job], None],
    ) -> None:
        self._launch = launch
        self._finish = finish
        self._run_here = run_here
        self._suspects: list[Job] = []
        self._changed = threading.Condition()
        self._busy = False
        self._child: Child | None = None

    def add(self, job: Job) -> None:
        with self._changed:
            self._suspects.append(job)
            self._changed.notify()
            was_busy, self._busy = self._busy, True
        if not was_busy:
            threading.Thread(target=self._work, name="postroad-isolator", daemon=True).start()

    def stop(self) -> list[Job]:
        """Give back the suspects that have not been tried."""
        with self._changed:
            untried, self._suspects = self._suspects, []
        return untried

    def _work(self) -> None:
        while True:
            while job := self._next():
                self._try(job)
            if self._child is not None:
                self._child.reap()
                self._child = None
            with self._changed:
                if not self._suspects:
                    self._busy = False
                    return

    def _next(self) -> Job | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._suspects, _LINGER):
                return None
            # At random: if a culprit takes the whole container down, its neighbours still get
            # their turn before it, long before the backstop.
            return self._suspects.pop(rng.randrange(len(self._suspects)))

    def _try(self, job: Job) -> None:
        note(logging.INFO, job.delivery, "Workers died while they held this, so it runs alone")
        for _ in range(CONDEMN_AFTER):
            child = self._ready_child()
            if child is None:
                break
            if outcome := self._ask(child, job):
                self._finish(job, outcome)
                return
            self._child = None
            child.process.kill()
            death = describe_exit(child.reap())
            if job.interruption:
                self._finish(job, Release(job.delivery))
                return
            note(logging.WARNING, job.delivery, f"Its process died, with {death}")
        else:
            job.error = WorkerKilled(f"the process that ran this message alone died, with {death}")
        self._run_here(job)
        while job.outcome is None:
            time.sleep(0.01)

    def _ready_child(self) -> Child | None:
        if self._child is None and self._launch is not None:
            try:
                child = Child(self._launch)
            except OSError as error:
                log.warning("Could not start a process: %s", error)
            else:
                if child.hear() is None:
                    child.reap()
                else:
                    self._child = child
        if self._child is None:
            log.warning(
                "No child process can load the app, so a suspect runs in this one. Define the app"
                " and its handlers at the top level of a module that can be imported."
            )
        return self._child

    def _ask(self, child: Child, job: Job) -> Outcome | None:
        job.cancel = child.process.kill
        if job.interruption or time.monotonic() > job.lease_ends:
            return Release(job.delivery)
        asked_at = time.monotonic()
        child.tell(msgspec.msgpack.encode(replace(job.delivery, crashes=0, receipt=True)))
        answer = child.hear()
        job.cancel = None
        if answer is None:
            return None
        job.ended_at = time.monotonic()
        job.duration = job.ended_at - asked_at
        outcome: Outcome = msgspec.msgpack.decode(answer, type=Outcome)
        return replace(outcome, delivery=job.delivery)
