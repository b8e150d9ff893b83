"""`postroad trace`: prints a flow as a tree."""

from collections.abc import Iterator
from datetime import datetime

import typer
from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from postroad.admin.trace import TracedAttempt, TracedDelivery, TracedMessage
from postroad.admin.trace_lines import Line, lines_of
from postroad.admin.trace_results import Trace, find_traces
from postroad.cli.options import (
    AsJson,
    URLs,
    argument,
)
from postroad.cli.output import console, print_json, print_stderr
from postroad.client.connections import Connections
from postroad.core.text import brief, counted, one_line, span, to_json
from postroad.runtime import io_thread

_MAX_INDENT = 8
"""Deeper messages are not indented further, or a long chain would leave no room for text."""

_STYLES = {"done": "green", "ok": "green", "dead": "red", "suspended": "blue", "snoozed": "blue"}
_STYLES |= dict.fromkeys(("duplicate", "skipped", "cancelled", "expired", "replaced"), "dim")
_STYLES |= dict.fromkeys(("gone", "unknown"), "dim")


def trace(
    tid: str = argument("TID", "Or a message's id, or its key."),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Show one flow across apps: what led to what, each attempt, and what still waits."""
    traces = io_thread.run(find_traces(Connections(urls), tid.strip()))
    if as_json:
        print_json(to_json([each.flow for each in traces]))
    else:
        for each in traces:
            console().print(_tree(each), "")
    if not traces:
        print_stderr(
            f"Error: history has no TID, message id, key or `once` value {brief(tid)}. It lasts"
            " 24 h unless App(history=...) says otherwise. Check that --store is the apps' own."
        )
        raise typer.Exit(1)


def _tree(trace: Trace) -> Tree:
    flow = trace.flow
    start = flow.messages[0].published_at
    note = f"  began {_local(start)}" + (
        ", but is too long to show whole" if flow.truncated else ""
    )
    path = [Tree(_line((f"Flow {flow.tid}", "bold"), (note, "dim")), guide_style="dim")]
    for line in lines_of(trace):
        message, delivery = line.message, line.delivery
        del path[min(line.depth, _MAX_INDENT) + 1 :]
        label = (
            _delivery_line(line, delivery)
            if delivery
            else _line(("event ", "dim"), (message.name, "bold magenta"))
        )
        if delivery is None or not message.is_event:
            label += _details(message, start)
        runs = [_attempt_line(line, run, start) for run in line.runs]
        parent = path[-1]
        path.append(parent.add(Group(label, *_workflow_lines(line), *runs)))
        if line.more_alike:
            alike = f"{delivery.queue}, {delivery.state}" if delivery else message.name
            parent.add(_line((f"... and {line.more_alike:,} more of {alike}", "dim")))
    return path[0]


def _workflow_lines(line: Line) -> Iterator[Text]:
    if (workflow := line.workflow) is None:
        return
    if workflow.wait:
        until = f", until {_local(workflow.until)}" if workflow.until else ""
        yield _line((f"  {workflow.wait}{until}", "blue"))
    if workflow.progress:
        yield _line((f"  {workflow.progress}", ""))
    if line.earlier_runs:
        yield _line((f"  ... {counted(line.earlier_runs, 'earlier run')}", "dim"))


def _details(message: TracedMessage, start: datetime) -> Text:
    details = [f"key {message.key}"] * (message.key is not None)
    details += [f"from {message.sender}"] * bool(message.is_event and message.sender)
    details += ["if its transaction committed"] * message.unconfirmed
    details += ["no subscriber"] * (not message.queues)
    details += [f"sent {_since(start, message.published_at)}", f"id {message.id}"]
    return _line((f"  {', '.join(details)}", "dim"))


def _delivery_line(line: Line, delivery: TracedDelivery) -> Text:
    state = f"  {delivery.state}"
    if delivery.state == "gone":
        state += ", since its dead letter was deleted or redriven"
    if delivery.due and delivery.state != "suspended":
        state += f", due {_local(delivery.due)}"
    return _line(
        (f"{line.kind} ", "dim"),
        (delivery.queue, "bold"),
        (f" for tenant {delivery.tenant}" if delivery.tenant else "", ""),
        (state, _STYLES.get(delivery.state, "yellow")),
    )


def _attempt_line(line: Line, run: TracedAttempt, start: datetime) -> Text:
    redelivered = ", redelivered" if run.redelivered else ""
    batch = f", in a batch of {run.batch_size:,}" if run.batch_size else ""
    style = _STYLES.get(run.outcome, "yellow")
    return _line(
        (f"  {line.name_of(run)}  ", ""),
        (run.outcome, style),
        (f"  {_since(start, run.started_at)}, for {span(run.duration)}", "dim"),
        (f" on {run.worker}{batch}{redelivered}", "dim"),
        (f"  {run.error}" if run.error else "", style),
    )


def _local(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "seconds")


def _since(start: datetime, moment: datetime) -> str:
    return f"+{span(max((moment - start).total_seconds(), 0))}"


def _line(*parts: tuple[str, str]) -> Text:
    return Text.assemble(*((one_line(text), style) for text, style in parts))
