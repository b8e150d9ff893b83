"""The awkward cases of a workflow's function, run by run, over the real transitions."""

from contextlib import suppress

import pytest

from postroad import TaskFailed
from postroad.core.errors import ConfigError
from postroad.core.results import transitions, upkeep, workflows
from postroad.core.results.record import Send, Signal, Start, Step, StepSet, StoredValue
from postroad.core.results.replay import MAX_STEPS, NotDeterministic, Replay
from postroad.core.results.workflows import UnsentStep

VALUE = StoredValue("{}")


def send_of(name, token, **fields):
    return Send(name, "shop.work", name, token, 1, 60, **fields)


class Flow:
    """One workflow with its steps. A function gets it, and calls `send`, `wait` and `replay`."""

    def __init__(self):
        self.now = 100.0
        self.record = transitions.announce(send_of("flow", "first"), None, self.now)
        self.steps = []
        self.sent = []

    def change(self, transition, *args):
        self.record = transition(*args, self.record, self.now)

    def run(self, function):
        """Returns the attempt's error. A `TaskFailed` makes the workflow a dead letter."""
        self.change(transitions.claim, self._message(), "owner", 1, 0, 30)
        assert self.record.is_owned_by("owner"), "The workflow has not been woken."
        self.replay, error = Replay("flow", self.record, list(self.steps)), None
        try:
            function(self)
        except BaseException as raised:
            error = raised
        run, error = self.replay.finish(error)
        if run:
            run.start = Start("work", "tid", None, VALUE)
            self.change(workflows.record_run, "owner", run)
            self._store_steps(run)
            self.change(workflows.confirm_steps, "owner", run)
        if error:
            delay = None if isinstance(error, TaskFailed) else 0
            self.change(transitions.fail, "owner", str(error), delay, None)
        elif run.wait:
            self.change(workflows.suspend, "owner", run)
        else:
            self.change(transitions.succeed, "owner", VALUE, None)
        return error

    def send(self, name):
        replay, at = self.replay, self.replay.position
        step = Step("flow", "first", at, name, VALUE)
        replay.add_step(
            lambda old: None if old.destination == name else f"is {name}, not {old.destination}.",
            lambda: UnsentStep(name, send_of(replay.id_of(at), replay.token_of(at)), step, False),
        )
        return at

    def wait(self, *positions, timeout=None):
        return self.replay.wait_for_steps(positions, timeout)

    def end_step(self, at, is_done=True):
        step, now = self.steps[at], self.now
        step = transitions.claim(send_of(step.id, step.send), "worker", 1, 0, 30, step, now)
        step = transitions.succeed("worker", VALUE, None, step, now) if is_done else step
        self.steps[at] = transitions.fail("worker", "OSError", None, None, step, now)
        self.change(workflows.report, "first", StepSet.of([at]))

    def redrive(self):
        self.change(upkeep.redrive, self._message())

    def _message(self):
        run = self.record.workflow.run if self.record.workflow else 0
        return send_of("flow", "first", is_workflow=True, run=run)

    def _store_steps(self, run):
        self.steps += [None] * (run.workflow.steps - len(self.steps))
        for unsent in run.unsent:
            at = unsent.step.position
            is_cancelled = at < (run.workflow.cancelled_at or 0)
            self.steps[at] = workflows.record_step(unsent, is_cancelled, self.steps[at], self.now)
            if workflows.must_send(unsent, self.steps[at]):
                self.sent.append(unsent.message)


@pytest.fixture
def flow():
    return Flow()


def charge_and_ship(flow):
    flow.wait(flow.send("charge"))
    flow.wait(flow.send("ship"))


def test_a_finally_block_sends_only_after_the_wait(flow):
    def function(flow):
        try:
            flow.wait(flow.send("charge"))
        finally:
            flow.send("clean up")

    flow.run(function)
    assert flow.sent == ["charge"]
    flow.end_step(0)
    flow.run(function)
    assert (flow.sent, flow.record.state) == (["charge", "clean up"], "done")


@pytest.mark.parametrize("then", [lambda: None, lambda: 1 / 0], ids=["returns", "raises"])
def test_the_rest_of_a_run_that_catches_its_suspension_is_void(flow, then):
    def function(flow):
        with suppress(BaseException):
            flow.wait(flow.send("charge"))
        with suppress(BaseException):
            flow.send("refund")
            flow.replay.sleep(5)
        then()

    assert flow.run(function) is None
    assert (flow.sent, flow.record.state) == (["charge"], "waiting")
    assert list(flow.record.workflow.wait.steps) == [0]


def catch_the_mismatch(flow):
    with suppress(BaseException):
        flow.send("refund")
    flow.send("mail")


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        (lambda flow: flow.send("refund"), "Step 1 of shop.work is refund, not charge."),
        (catch_the_mismatch, "Step 1 of shop.work is refund, not charge."),
        (lambda flow: flow.wait(flow.send("charge")), "returned after 1 step, but had sent 2"),
        (lambda flow: flow.replay.sleep(1), "Wait 1 of shop.work is sleep(), but was result()"),
        (
            lambda flow: (flow.wait(flow.send("charge")), flow.replay.sleep(1)),
            "called sleep() after 1 step, but had sent 2 by then before. The next was ship.",
        ),
    ],
)
def test_a_changed_function_fails_its_attempt_and_a_rollback_heals_it(flow, changed, text):
    for at in range(2):
        flow.run(charge_and_ship)
        flow.end_step(at)
    error = flow.run(changed)
    assert isinstance(error, NotDeterministic)
    assert text in str(error)
    assert flow.run(charge_and_ship) is None
    assert (flow.sent, flow.record.state) == (["charge", "ship"], "done")


def test_the_step_after_the_last_allowed_one_is_refused(flow):
    flow.change(transitions.claim, send_of("flow", "first", is_workflow=True), "owner", 1, 0, 30)
    flow.replay = Replay("flow", flow.record, [])
    for _ in range(MAX_STEPS):
        flow.send("page")
    with pytest.raises(ConfigError, match="has sent 50,000 steps, which is the limit"):
        flow.send("page")
    assert len(flow.replay.finish(None)[0].unsent) == 50_000


def test_a_step_that_ends_after_the_deadline_stays_a_timeout_however_late_the_run(flow):
    def function(flow):
        with pytest.raises(TimeoutError):
            flow.wait(flow.send("charge"), timeout=5)
        flow.wait(flow.send("ask"))

    flow.run(function)
    flow.now += 6
    for at in range(2):
        flow.end_step(at)
        assert flow.run(function) is None
    assert flow.record.state == "done"


def test_each_signal_is_taken_once_and_a_late_one_is_left_for_the_next_wait(flow):
    def function(flow):
        seen.clear()
        for _ in range(3):
            try:
                seen.append(flow.replay.wait_for_signal("approved", 5).id)
            except TimeoutError:
                seen.append("timeout")

    seen = []
    for _ in range(2):  # The answer to the first write was lost.
        flow.change(workflows.add_signal, Signal("early", "approved", VALUE))
    flow.run(function)
    flow.now += 6
    flow.change(workflows.add_signal, Signal("late", "approved", VALUE))
    flow.run(function)
    assert (seen, flow.record.state) == (["early", "timeout", "late"], "done")


def test_a_redrive_runs_only_the_failed_steps_of_the_last_wait_again(flow):
    def function(flow):
        with suppress(TaskFailed):
            flow.wait(flow.send("optional"))
        flow.wait(flow.send("a"), flow.send("b"), flow.send("c"))

    flow.run(function)
    flow.end_step(0, is_done=False)
    flow.run(function)
    for at in (1, 2, 3):
        flow.end_step(at, is_done=at == 2)
    assert isinstance(flow.run(function), TaskFailed)
    flow.redrive()
    flow.run(function)
    assert flow.sent[4:] == ["a", "c"]


def test_a_workflow_that_has_compensated_is_not_redriven(flow):
    def function(flow):
        try:
            flow.wait(flow.send("ship"))
        except TaskFailed:
            flow.send("refund")
            raise

    flow.run(function)
    flow.end_step(0, is_done=False)
    flow.run(function)
    flow.redrive()
    assert (flow.sent, flow.record.state) == (["ship", "refund"], "dead")


def test_a_cancelled_workflow_compensates_and_its_redrive_repeats_no_cancelled_step(flow):
    def function(flow):
        ship = flow.send("ship")
        try:
            flow.wait(ship)
        except TaskFailed:
            flow.wait(ship, flow.send("refund"), flow.send("mail"))

    flow.run(function)
    flow.change(transitions.cancel)
    flow.steps[0] = transitions.cancel(flow.steps[0], flow.now)
    flow.run(function)
    flow.end_step(1, is_done=False)
    flow.end_step(2)
    flow.run(function)
    flow.redrive()
    flow.run(function)
    flow.end_step(1)
    flow.run(function)
    assert (flow.sent, flow.record.state) == (["ship", "refund", "mail", "refund"], "cancelled")
