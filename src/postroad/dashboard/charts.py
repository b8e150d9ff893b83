"""Computes the shapes of charts. The templates draw them as SVG, in a box of 100 by 100."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from postroad.admin.sampler import Sample
from postroad.admin.trace import Flow, TracedAttempt
from postroad.core.text import span

_MIN_WINDOW = 60.0
_SPARKLINE_SAMPLES = 60

Measure = Callable[[Sample], float | None]


@dataclass
class ChartLine:
    """One series. `tone` is a CSS class, and `stroke` and `area` are SVG paths."""

    label: str
    tone: str
    latest: str | None
    stroke: str
    area: str


@dataclass
class Chart:
    """A chart of the recent past. `window` labels its time axis, and `top` its value axis."""

    title: str
    window: str
    top: str
    lines: list[ChartLine]


def queue_charts(samples: Sequence[Sample]) -> list[Chart]:
    """Return the charts of depth, rate, latency and errors."""

    def count(value: float) -> str:
        return f"{value:,.0f}"

    def rate(value: float) -> str:
        return f"{value:,.{1 if 0 < value < 10 else 0}f}/s"

    depth = ("ready", "main", lambda p: p.ready), ("unacked", "second", lambda p: p.unacked)
    latency = ("wait", "main", lambda p: p.wait), ("handler", "second", lambda p: p.handling)
    return [
        _chart("Depth", samples, count, 10, *depth),
        _chart("Rate", samples, rate, 1, ("handled", "good", lambda p: p.success_rate)),
        _chart("Latency", samples, span, 0.01, *latency),
        _chart("Errors", samples, rate, 1, ("failed", "bad", lambda p: p.failure_rate)),
    ]


def sparkline(samples: Sequence[Sample]) -> ChartLine:
    depth = "ready", "main", lambda p: p.ready
    return _chart("", samples[-_SPARKLINE_SAMPLES:], str, 10, depth).lines[0]


def _chart(
    title: str,
    samples: Sequence[Sample],
    format_value: Callable[[float], str],
    min_top: float,
    *measures: tuple[str, str, Measure],
) -> Chart:
    end = samples[-1].at if samples else 0
    window = max(end - samples[0].at if samples else 0, _MIN_WINDOW)
    values = (measure(sample) or 0 for _, _, measure in measures for sample in samples)
    top = _round_up(max([min_top, *values]))
    lines = []
    for label, tone, measure in measures:
        stroke = area = ""
        for is_gap, run in groupby(samples, lambda sample: measure(sample) is None):  # noqa: B023
            if not is_gap:
                xys = [
                    (100 - (end - p.at) / window * 100, 100 - (measure(p) or 0) / top * 100)
                    for p in run
                ]
                # The first point is repeated, so that a single sample is drawn as a dot.
                path = "L".join(f"{x:.2f},{y:.1f}" for x, y in [xys[0], *xys])
                stroke += f"M{path}"
                area += f"M{path}V100H{xys[0][0]:.2f}Z"
        latest = measure(samples[-1]) if samples else None
        lines.append(
            ChartLine(label, tone, None if latest is None else format_value(latest), stroke, area)
        )
    return Chart(title, span(window), format_value(top), lines)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 5, 10) if step * power >= value)


class Timeline:
    """Places the events of a flow on the trace page's time axis, in percent of its width."""

    def __init__(self, flow: Flow) -> None:
        self.start = min(message.published_at for message in flow.messages)
        ends = [self.since(message.published_at) for message in flow.messages]
        runs = (run for m in flow.messages for each in m.queues for run in each.attempts)
        self.length = max(0.001, *ends, *(self.since(r.started_at) + r.duration for r in runs))

    def since(self, moment: datetime) -> float:
        return max((moment - self.start).total_seconds(), 0)

    def x(self, moment: datetime) -> str:
        return f"{self.since(moment) / self.length * 99:.2f}%"

    def width(self, run: TracedAttempt) -> str:
        return f"{max(run.duration / self.length * 99, 0.9):.2f}%"
