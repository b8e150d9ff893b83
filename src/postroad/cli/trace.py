"""`postroad trace`: prints a flow as a tree."""

from datetime import datetime

import typer
from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from postroad.admin.trace import Flow, TracedAttempt, TracedDelivery, TracedMessage, find_flows
from postroad.cli.options import (
    AsJson,
    URLs,
    argument,
)
from postroad.cli.output import console, print_json, print_stderr
from postroad.client.connections import Connections
from postroad.core.text import brief, one_line, span, to_json
from postroad.runtime import io_thread

_MAX_INDENT = 8
"""Deeper messages are not indented further, or a long chain would leave no room for text."""

_STYLES = {"done": "green", "ok": "green", "dead": "red", "duplicate": "dim", "unknown": "dim"}


def trace(
    tid: str = argument("TID", "Or a message's id, or its key."),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Show one flow across apps: what led to what, each attempt, and what still waits."""
    flows = io_thread.run(find_flows(Connections(urls), tid.strip()))
    if as_json:
        print_json(to_json(flows))
    else:
        for flow in flows:
            console().print(_tree(flow), "")
    if not flows:
        print_stderr(
            f"Error: history has no TID, message id or key {brief(tid)}. It lasts 24 h unless"
            " App(history=...) says otherwise. Check that --store is the apps' own."
        )
        raise typer.Exit(1)


def _tree(flow: Flow) -> Tree:
    start = flow.messages[0].published_at
    note = f"  began {_local(start)}" + (
        ", but is too long to show whole" if flow.truncated else ""
    )
    path = [Tree(_line((f"Flow {flow.tid}", "bold"), (note, "dim")), guide_style="dim")]
    for message, delivery, depth in flow.outline():
        del path[min(depth, _MAX_INDENT) + 1 :]
        label = (
            _delivery_line(message, delivery)
            if delivery
            else _line(("event ", "dim"), (message.name, "bold magenta"))
        )
        if delivery is None or not message.is_event:
            label += _details(message, start)
        runs = [_attempt_line(run, start) for run in delivery.attempts] if delivery else []
        path.append(path[-1].add(Group(label, *runs)))
    return path[0]


def _details(message: TracedMessage, start: datetime) -> Text:
    details = [f"key {message.key}"] * (message.key is not None)
    details += [f"from {message.sender}"] * bool(message.is_event and message.sender)
    details += ["if its transaction committed"] * message.unconfirmed
    details += ["no subscriber"] * (not message.queues)
    details += [f"sent {_since(start, message.published_at)}", f"id {message.id}"]
    return _line((f"  {', '.join(details)}", "dim"))


def _delivery_line(message: TracedMessage, delivery: TracedDelivery) -> Text:
    state = f"  {delivery.state}" + (f", due {_local(delivery.due)}" if delivery.due else "")
    return _line(
        ("on " if message.is_event else "task ", "dim"),
        (delivery.queue, "bold"),
        (state, _STYLES.get(delivery.state, "yellow")),
    )


def _attempt_line(run: TracedAttempt, start: datetime) -> Text:
    redelivered = ", redelivered" if run.redelivered else ""
    style = _STYLES.get(run.outcome, "yellow")
    return _line(
        (f"  attempt {run.attempt}  ", ""),
        (run.outcome, style),
        (f"  {_since(start, run.started_at)}, for {span(run.duration)}", "dim"),
        (f" on {run.worker}{redelivered}", "dim"),
        (f"  {run.error}" if run.error else "", style),
    )


def _local(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "seconds")


def _since(start: datetime, moment: datetime) -> str:
    return f"+{span(max((moment - start).total_seconds(), 0))}"


def _line(*parts: tuple[str, str]) -> Text:
    return Text.assemble(*((one_line(text), style) for text, style in parts))
