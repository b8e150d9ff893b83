"""One run of a workflow's function, compared with what earlier runs have recorded."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NoReturn

from msgspec.structs import replace

from postroad.core.errors import ConfigError, PostroadError
from postroad.core.results.record import NO_STEPS, Result, Signal, Step, StepSet, Wait, step_prefix
from postroad.core.results.status import Status, TaskFailed, status_of
from postroad.core.results.workflows import Run, UnsentStep, is_due_for_rerun
from postroad.core.text import counted

MAX_STEPS = 50_000


class Suspended(BaseException):
    """Ends a run of a workflow's function. It gets past the user's `except Exception`."""


class NotDeterministic(PostroadError):
    """A workflow's function did something other than its record says."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"{difference} A workflow must do the same on each run, so move clocks, randomness and"
            " queries into a task. If you changed its steps, roll that back and declare a new"
            " workflow."
        )


class WaitEnd(StrEnum):
    """How a wait ended."""

    STEPS = "r"
    SLEPT = "s"
    SIGNAL = "g"
    TIMEOUT = "t"
    CANCELLED = "c"


_WAIT_NAMES = {WaitEnd.STEPS: "result()", WaitEnd.SLEPT: "sleep()", WaitEnd.SIGNAL: "wait_for()"}


class Replay:
    """Answers a workflow's sends and waits from its record, and collects those that are new.

    The function may go on after `Suspended` was raised, for example in a `finally` block. That part
    of the run is void: its sends are ignored, and every wait raises `Suspended` again.
    """

    def __init__(self, name: str, record: Result, steps: Sequence[Result | None]) -> None:
        assert record.workflow is not None
        assert record.claim is not None
        self._name = name
        self._record = record
        self._workflow = workflow = record.workflow
        self._now = record.claim.since
        self._prefix = step_prefix(name, record.send)
        self._steps = {
            position: step
            for position, step in enumerate(steps)
            if step and not is_due_for_rerun(self._redrive_of(position), step)
        }
        self._recorded = steps
        self.position = 0
        """How many steps the function has sent in this run."""
        self._unsent: list[UnsentStep] = []
        self._wait_index = self._signal_index = 0
        self._waits = list(workflow.waits)
        self._failures = dict(workflow.failures)
        self._taken = list(workflow.taken)
        self._signals = list(workflow.signals)
        self._cancelled_at = workflow.cancelled_at
        self._failed_waits: dict[TaskFailed, tuple[StepSet, int, int]] = {}
        """Maps each error to its failed steps, and to the counts of steps and waits until then."""
        self._raised: set[int] = set()
        """The positions of the steps whose failure this run has raised."""
        self._suspension: tuple[Wait, float | None] | None = None
        self._mismatch: NotDeterministic | None = None

    @property
    def is_void(self) -> bool:
        return self._suspension is not None or self._mismatch is not None

    def id_of(self, position: int) -> str:
        return f"{self._prefix}{position}"

    def token_of(self, position: int) -> str:
        """A step that runs again after a redrive is a new send under its old id."""
        redrive = self._redrive_of(position)
        return f"{self.id_of(position)}-{redrive}" if redrive else self.id_of(position)

    def add_step(
        self, difference: Callable[[Step], str | None], describe: Callable[[], UnsentStep]
    ) -> None:
        """Take the next position. `difference` says how a recorded step differs from this one."""
        position, workflow = self.position, self._workflow
        if self.is_void:
            return
        if position == MAX_STEPS:
            raise ConfigError(
                f"{self._record.queue} has sent {MAX_STEPS:,} steps, which is the limit. Split the"
                " work among nested workflows, or have it enqueue itself and return."
            )
        recorded = self._recorded[position] if position < len(self._recorded) else None
        if recorded and recorded.step and (text := difference(recorded.step)):
            self._fail(f"Step {position + 1} of {self._record.queue} {text}")
        if position >= workflow.sent or position in workflow.steps_to_rerun:
            self._unsent.append(replace(describe(), redrive=self._redrive_of(position)))
        self.position += 1

    def wait_for_steps(self, positions: Sequence[int], timeout: float | None) -> list[Result]:
        if self._end_of_wait(WaitEnd.STEPS) is None:
            deadline = self._deadline()
            if unfinished := [at for at in positions if not self._has_ended(at, deadline)]:
                self._time_out_or_suspend(Wait(self._wait_index, StepSet.of(unfinished)), timeout)
            self._add_wait(WaitEnd.STEPS)
            first = next(iter(self._failed(positions)), None)
            if first is not None and first not in self._failures:
                self._failures[first] = _without_links(self._steps[first])
        for position in positions:
            if failure := self._failures.get(position):
                error = TaskFailed(status_of(failure, self._now), f"The step {failure.queue}")
                # A failure that an earlier wait has raised must stay, even after a redrive.
                failed = StepSet.of(at for at in self._failed(positions) if at not in self._raised)
                self._raised.add(position)
                self._failed_waits[error] = failed, self.position, self._wait_index
                raise error
        if not all(self._has_ended(at) for at in positions) or self._failed(positions):
            self._fail(
                f"Wait {self._wait_index} of {self._record.queue} is for other steps than before."
            )
        return [self._steps[position] for position in positions]

    def sleep(self, seconds: float) -> None:
        if self._end_of_wait(WaitEnd.SLEPT) is None:
            if self._now < self._deadline():
                self._suspend(Wait(self._wait_index), seconds)
            self._add_wait(WaitEnd.SLEPT)

    def wait_for_signal(self, name: str, timeout: float | None) -> Signal:
        if self._end_of_wait(WaitEnd.SIGNAL) is None:
            deadline = self._deadline()
            arrived = (s for s in self._signals if s.name == name and s.sent_at <= deadline)
            if (signal := next(arrived, None)) is None:
                self._time_out_or_suspend(Wait(self._wait_index, signal=name), timeout)
            self._signals.remove(signal)
            self._taken.append(signal)
            self._add_wait(WaitEnd.SIGNAL)
        signal = self._taken[self._signal_index]
        self._signal_index += 1
        if signal.name != name:
            self._fail(
                f"{self._record.queue} waits for {name}, but took {signal.name} here before."
            )
        return signal

    def finish(self, error: BaseException | None) -> tuple[Run | None, BaseException | None]:
        """Return what the run did, and the error with which the attempt fails, if any.

        `error` is what the function raised. The run is None if nothing of it may be stored.
        """
        if self._suspension is not None:
            return self._run(), None
        if self._mismatch is not None:
            return None, self._mismatch
        if self.position < self._workflow.steps:
            return None, error or NotDeterministic(self._too_few_steps("returned"))
        if isinstance(error, TaskFailed | None) and self._must_deliver_cancel():
            self._cancelled_at = self.position
        if not isinstance(error, TaskFailed):
            return self._run(is_returning=error is None), error
        failed, steps, waits = self._failed_waits.get(error, (NO_STEPS, 0, 0))
        if self._cancelled_at is not None:
            # Only a step that was sent after the cancellation can make it a dead letter.
            failed -= StepSet.of(range(self._cancelled_at))
            if not failed:
                return self._run(is_returning=True), None
        run = self._run()
        went_on = bool(failed) and (steps, waits) != (self.position, len(self._waits))
        run.workflow = replace(run.workflow, uncaught=failed, went_on=went_on)
        return run, error

    def _redrive_of(self, position: int) -> int:
        return self._workflow.redrives if position in self._workflow.steps_to_rerun else 0

    def _run(self, is_returning: bool = False) -> Run:
        workflow = replace(
            self._workflow,
            is_returning=is_returning,
            steps=self.position,
            ended=StepSet.of(filter(self._has_ended, self._steps)),
            waits="".join(self._waits),
            failures=self._failures,
            taken=tuple(self._taken),
            cancelled_at=self._cancelled_at,
            uncaught=NO_STEPS,
            went_on=False,
        )
        wait, timeout = self._suspension or (None, None)
        return Run(workflow, self._unsent, self._record.is_cancel_requested, wait, timeout)

    def _end_of_wait(self, kind: WaitEnd) -> str | None:
        """Replay how this wait ended before. Returns None if it has not ended yet."""
        if self.is_void:
            raise Suspended
        if self._wait_index == len(self._waits):
            if self.position < self._workflow.steps:
                self._fail(self._too_few_steps(f"called {_WAIT_NAMES[kind]}"))
            if not self._must_deliver_cancel():
                return None
            self._cancelled_at = self.position
            self._waits.append(WaitEnd.CANCELLED)
        ending = WaitEnd(self._waits[self._wait_index])
        self._wait_index += 1
        if ending is WaitEnd.CANCELLED:
            raise TaskFailed(Status("cancelled"), f"The workflow {self._record.queue}")
        if ending is WaitEnd.TIMEOUT and kind is not WaitEnd.SLEPT:
            raise TimeoutError(f"{_WAIT_NAMES[kind]} timed out in {self._record.queue}.")
        if ending is not kind:
            before = _WAIT_NAMES.get(ending, "a wait that timed out")
            self._fail(
                f"Wait {self._wait_index} of {self._record.queue} is {_WAIT_NAMES[kind]}, but was"
                f" {before} before."
            )
        return ending

    def _add_wait(self, ending: WaitEnd) -> None:
        self._waits.append(ending)
        self._wait_index += 1

    def _deadline(self) -> float:
        """The deadline that the pending wait got when it first suspended the workflow."""
        wait = self._workflow.wait
        if wait is None or wait.index != self._wait_index or wait.deadline is None:
            return math.inf
        return wait.deadline

    def _time_out_or_suspend(self, wait: Wait, timeout: float | None) -> NoReturn:
        if self._now < self._deadline():
            self._suspend(wait, timeout)
        self._add_wait(WaitEnd.TIMEOUT)
        name = _WAIT_NAMES[WaitEnd.SIGNAL if wait.signal else WaitEnd.STEPS]
        raise TimeoutError(f"{name} timed out in {self._record.queue}.")

    def _suspend(self, wait: Wait, timeout: float | None) -> NoReturn:
        deadline = self._deadline()
        if deadline < math.inf:
            wait = replace(wait, deadline=deadline)
        self._suspension = wait, timeout
        raise Suspended

    def _fail(self, difference: str) -> NoReturn:
        self._mismatch = NotDeterministic(difference)
        raise Suspended

    def _too_few_steps(self, what: str) -> str:
        recorded = self._recorded[self.position]
        next_step = (
            f" The next was {recorded.step.destination}." if recorded and recorded.step else ""
        )
        return (
            f"{self._record.queue} {what} after {counted(self.position, 'step')}, but had sent"
            f" {self._workflow.steps} by then before.{next_step}"
        )

    def _must_deliver_cancel(self) -> bool:
        return self._record.is_cancel_requested and self._cancelled_at is None

    def _has_ended(self, position: int, deadline: float = math.inf) -> bool:
        if position in self._failures:
            return True
        step = self._steps.get(position)
        return step is not None and step.finished_at is not None and step.finished_at <= deadline

    def _failed(self, positions: Sequence[int]) -> list[int]:
        return [
            at
            for at in positions
            if at in self._failures or (self._has_ended(at) and self._steps[at].state != "done")
        ]


def _without_links(step: Result) -> Result:
    """The part of a failed step's record that its `Status` shows."""
    return replace(step, step=None, workflow=None, followers=(), closed=(), ended_sends=())
