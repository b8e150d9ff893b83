"""Lays a trace out as lines, for the terminal and the dashboard.

A workflow may have thousands of steps and runs. Those that look like earlier ones are counted
instead of shown, so that the few that differ stand out.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from postroad.admin.trace import TracedAttempt, TracedDelivery, TracedMessage
from postroad.admin.trace_results import Trace, WorkflowSummary
from postroad.core.results.record import is_step_id

_MAX_ALIKE = 5
"""How many of a workflow's steps with the same name and state are shown."""
_MAX_RUNS = 5
"""How many of a workflow's latest runs are shown."""


@dataclass
class Line:
    """An event, or what became of a message in one queue."""

    message: TracedMessage
    delivery: TracedDelivery | None
    depth: int
    workflow: WorkflowSummary | None
    runs: list[TracedAttempt] = field(default_factory=list)
    earlier_runs: int = 0
    """How many runs of a workflow are left out of `runs`."""
    more_alike: int = 0
    """How many later steps like this one have no line."""

    @property
    def kind(self) -> str:
        if self.message.is_event:
            return "on" if self.delivery else "event"
        return "workflow" if self.workflow else "step" if is_step_id(self.message.id) else "task"

    def name_of(self, run: TracedAttempt) -> str:
        """The label of an attempt. Each run of a workflow counts its attempts from 1."""
        if self.workflow is None:
            name = f"attempt {run.attempt}"
        else:
            name = "run" if run.attempt == 1 else f"run, attempt {run.attempt}"
        if run.redriven:
            return f"{name} after a redrive"
        return f"{name} of a replay or resend" if run.repeated else name


def lines_of(trace: Trace) -> list[Line]:
    lines: list[Line] = []
    seen: Counter[object] = Counter()
    last_shown: dict[object, Line] = {}
    hidden_below: int | None = None
    outline = list(trace.flow.outline())
    for (message, delivery, depth), states in zip(outline, _states_below(outline), strict=True):
        if hidden_below is not None and depth > hidden_below:
            continue
        hidden_below = None
        line = Line(message, delivery, depth, trace.workflows.get(message.id))
        if is_step_id(message.id) and line.kind != "on":
            name, state = (delivery.queue, delivery.state) if delivery else (message.name, None)
            likeness = message.parent_id, name, state, states
            seen[likeness] += 1
            if seen[likeness] > _MAX_ALIKE:
                last_shown[likeness].more_alike += 1
                hidden_below = depth
                continue
            last_shown[likeness] = line
        if delivery:
            line.runs = delivery.attempts[-_MAX_RUNS:] if line.workflow else delivery.attempts
            line.earlier_runs = len(delivery.attempts) - len(line.runs)
        lines.append(line)
    return lines


def _states_below(
    outline: list[tuple[TracedMessage, TracedDelivery | None, int]],
) -> Iterator[frozenset[str]]:
    """For each line, the states of all the messages that it led to.

    Steps count as alike only if these match, so one that led to a dead letter stays visible.
    """
    found: list[frozenset[str]] = []
    by_depth: dict[int, set[str]] = {}
    for _, delivery, depth in reversed(outline):
        below = by_depth.pop(depth + 1, set())
        found.append(frozenset(below))
        by_depth.setdefault(depth, set()).update(below, [delivery.state] if delivery else ())
    return reversed(found)
