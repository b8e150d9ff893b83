"""The geometry of charts. Templates draw them as SVG in a box of 100 by 100."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from postroad.admin.trace import Flow, Run
from postroad.admin.watch import Point
from postroad.core.text import span

_SHORTEST_WINDOW = 60.0
_SPARK_POINTS = 60

Measure = Callable[[Point], float | None]


@dataclass
class Line:
    label: str
    tone: str
    latest: str | None
    stroke: str
    area: str


@dataclass
class Chart:
    title: str
    window: str
    top: str
    lines: list[Line]


def all_four(points: Sequence[Point]) -> list[Chart]:
    def count(value: float) -> str:
        return f"{value:,.0f}"

    def rate(value: float) -> str:
        return f"{value:,.{1 if 0 < value < 10 else 0}f}/s"

    depth = ("ready", "main", lambda p: p.ready), ("unacked", "second", lambda p: p.unacked)
    latency = ("wait", "main", lambda p: p.wait), ("handler", "second", lambda p: p.handling)
    return [
        _chart("Depth", points, count, 10, *depth),
        _chart("Rate", points, rate, 1, ("handled", "good", lambda p: p.done_rate)),
        _chart("Latency", points, span, 0.01, *latency),
        _chart("Errors", points, rate, 1, ("failed", "bad", lambda p: p.failure_rate)),
    ]


def sparkline(points: Sequence[Point]) -> Line:
    depth = "ready", "main", lambda p: p.ready
    return _chart("", points[-_SPARK_POINTS:], str, 10, depth).lines[0]


def _chart(
    title: str,
    points: Sequence[Point],
    show: Callable[[float], str],
    least_top: float,
    *measures: tuple[str, str, Measure],
) -> Chart:
    end = points[-1].at if points else 0
    window = max(end - points[0].at if points else 0, _SHORTEST_WINDOW)
    values = (measure(point) or 0 for _, _, measure in measures for point in points)
    top = _round_up(max([least_top, *values]))
    lines = []
    for label, tone, measure in measures:
        stroke = area = ""
        for is_gap, run in groupby(points, lambda point: measure(point) is None):  # noqa: B023
            if not is_gap:
                xys = [
                    (100 - (end - p.at) / window * 100, 100 - (measure(p) or 0) / top * 100)
                    for p in run
                ]
                # The first point comes twice, so that one alone is drawn as a dot.
                path = "L".join(f"{x:.2f},{y:.1f}" for x, y in [xys[0], *xys])
                stroke += f"M{path}"
                area += f"M{path}V100H{xys[0][0]:.2f}Z"
        latest = measure(points[-1]) if points else None
        lines.append(Line(label, tone, None if latest is None else show(latest), stroke, area))
    return Chart(title, span(window), show(top), lines)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 5, 10) if step * power >= value)


class Timeline:
    """Where a flow's moments lie on its waterfall, in percent."""

    def __init__(self, flow: Flow) -> None:
        self.start = min(message.published_at for message in flow.messages)
        ends = [self.since(message.published_at) for message in flow.messages]
        runs = (run for m in flow.messages for each in m.queues for run in each.attempts)
        self.length = max(0.001, *ends, *(self.since(r.started_at) + r.duration for r in runs))

    def since(self, moment: datetime) -> float:
        return max((moment - self.start).total_seconds(), 0)

    def x(self, moment: datetime) -> str:
        return f"{self.since(moment) / self.length * 99:.2f}%"

    def width(self, run: Run) -> str:
        return f"{max(run.duration / self.length * 99, 0.9):.2f}%"
