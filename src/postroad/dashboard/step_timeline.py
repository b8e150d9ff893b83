"""Places a workflow's steps on a time line. Its size does not grow with the number of steps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from postroad.admin.workflows import StepStatus, WorkflowDetails

_COLUMNS = 200
_PROMINENCE = "dead", "running", "waiting", "cancelled", "expired", "replaced", "done"
"""Where steps overlap, the state that comes first here is drawn."""


@dataclass
class Bar:
    """A stretch of the time line, in percent of its width."""

    x: float
    width: float
    state: str = ""


@dataclass
class Track:
    """Some steps on one line. `extent` reaches from the first send to the last end."""

    extent: Bar
    bars: list[Bar]
    counts: Counter[str]
    """How many of the steps are in each state."""


class StepTimeline:
    """The time from a workflow's send until its last step's end, or until now if a step is open.

    It leaves out any later wait, since a week's wait for a signal would squeeze all the steps into
    one column.
    """

    def __init__(self, workflow: WorkflowDetails) -> None:
        self._steps, self._now = workflow.steps, workflow.now
        self.start = workflow.status.enqueued_at
        end = max((step.finished_at or self._now for step in self._steps), default=self._now)
        self.length = max(end - self.start, 0.001)

    def by_destination(self) -> dict[str, Track]:
        """A track for each task or event, in the order of its first step."""
        groups = defaultdict(list)
        for step in self._steps:
            groups[step.destination].append(step)
        return {destination: self.track(steps) for destination, steps in groups.items()}

    def track(self, steps: Sequence[StepStatus]) -> Track:
        spans = {span for step in steps if (span := self._span(step))}
        columns = [""] * _COLUMNS
        for first, last, state in sorted(spans, key=lambda span: -_PROMINENCE.index(span[2])):
            columns[first : last + 1] = [state] * (last + 1 - first)
        bars, column = [], 0
        for state, run in groupby(columns):
            width = len(list(run))
            if state:
                bars.append(_bar(column, width, state))
            column += width
        first = self._column(min(step.enqueued_at for step in steps))
        last = self._column(max(step.finished_at or self._now for step in steps))
        counts = Counter[str](sorted((step.state for step in steps), key=_PROMINENCE.index))
        return Track(_bar(first, max(last + 1 - first, 0)), bars, counts)

    def _span(self, step: StepStatus) -> tuple[int, int, str] | None:
        """The columns from the step's first attempt to its end. None if it has not started."""
        if (start := step.started_at or step.finished_at) is None:
            return None
        first = self._column(start)
        return first, max(first, self._column(step.finished_at or self._now)), step.state

    def _column(self, moment: float) -> int:
        return min(max(int((moment - self.start) / self.length * _COLUMNS), 0), _COLUMNS - 1)


def _bar(column: int, width: int, state: str = "") -> Bar:
    return Bar(column * 100 / _COLUMNS, width * 100 / _COLUMNS, state)
