"""The invariants that hold at every write and every call, whatever users and operators do."""

import logging
import time

import msgspec

from postroad import Reject, TaskFailed
from postroad.core.results.record import Result, step_prefix

_CANCEL_DELAY = 600
"""Faults delay the cancelling of a step by less than this."""


def decode(record):
    return record and msgspec.json.decode(record.value, type=Result)


class Checker(logging.Handler):
    """It collects violations, since the code under test would catch an exception."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.violations = []
        self.history = []
        self.calls = []
        """The `Send` of each call that has started."""
        self.events = set()
        """The ids of the steps that are events."""
        self._ended_at = {}
        self._values = {}
        self._cancelled_steps = {}

    def require(self, condition, text):
        if not condition:
            self.violations.append(f"{time.time():.3f} {text}")

    def emit(self, record):
        text = self.format(record)
        self.require("Dead-lettered" in text, f"An error was logged: {text}")

    def on_write(self, name, old, new):
        self.history.append((time.time(), name, new.value.decode()))
        before, after = decode(old), decode(new)
        if name.startswith("once "):
            return
        if after.step and after.step.destination == "model.noted":
            self.events.add(name)
        is_same_send = before is not None and before.send == after.send
        if is_same_send and before.has_ended and before.state != "dead":
            is_final = (before.state, before.value) == (after.state, after.value)
            self.require(is_final, f"The end of {name} changed.")
        if is_same_send and after.state == "done" and before.claim and not after.once:
            is_owners = self._values.get(before.claim.owner) == after.value
            self.require(is_owners, f"{name} has the value of a worker that had lost it.")
        if is_same_send and before.workflow and before.is_cancel_requested:
            self.require(after.state != "done", f"{name} is done, though it was cancelled.")
        if after.workflow and after.workflow.cancelled_at is not None:
            for position in range(after.workflow.cancelled_at):
                step = f"{step_prefix(name, after.send)}{position}"
                self._cancelled_steps.setdefault(step, time.time())
        if before and before.state == "dead":  # It may be redriven.
            self._ended_at.pop((name, before.send), None)
            self._cancelled_steps.pop(name, None)
        for token in (*after.cancelled_sends, *([after.send] if after.has_ended else [])):
            self._ended_at.setdefault((name, token), time.time())

    def before_call(self, job):
        send = job.tracking.send
        self.calls.append(send)
        ended_at = self._ended_at.get((send.name, send.token), job.received_at)
        self.require(job.received_at <= ended_at, f"{send.name} ran after its end.")
        cancelled_at = self._cancelled_steps.get(send.name, job.received_at)
        is_late = job.received_at > cancelled_at + _CANCEL_DELAY and not send.is_workflow
        is_redriven = job.delivery.receipt.is_redriven
        self.require(not is_late or is_redriven, f"{send.name} outlived its cancelled workflow.")

    def after_call(self, job, has_crashed):
        self._values[job.tracking.owner] = job.tracking.value
        is_expected = job.error is None or type(job.error) in (Reject, OSError, TaskFailed)
        is_cut_short = has_crashed or job.interruption
        self.require(is_expected or is_cut_short, f"{job.tracking.send.name}: {job.error!r}")
