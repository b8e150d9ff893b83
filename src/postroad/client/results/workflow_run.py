"""What a workflow's function calls while it runs: its sends, its waits, `sleep` and `wait_for`."""

import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec

from postroad.client.producer import Producer
from postroad.client.receipt import Receipt, link, refuse_foreign_receipt, source_of
from postroad.client.results.task_results import TaskResults
from postroad.client.results.values import load_value, store_value
from postroad.core import app_headers
from postroad.core.blob_refs import decode_fields
from postroad.core.codec import Codec
from postroad.core.codec.comparison import difference
from postroad.core.durations import Duration, to_seconds
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError, InvalidMessage, InvalidPayload
from postroad.core.events import event_type_of
from postroad.core.message import refuse_in_workflow, running_workflow
from postroad.core.results.record import SEND_HEADER, Result, Send, Step
from postroad.core.results.replay import Replay, Suspended
from postroad.core.results.workflows import UnsentStep
from postroad.runtime.callers import Caller

E = TypeVar("E")

_MAX_SHOWN = 300
"""How many bytes of a step's arguments an error shows."""


class WorkflowRun:
    """One call of a workflow's function. It is also the `Source` of the receipts of its steps.

    Nothing is sent during the call. The worker sends the new steps once the function has ended.
    """

    def __init__(
        self, producer: Producer, name: str, record: Result, steps: Sequence[Result | None]
    ) -> None:
        self.queue = record.queue
        self.replay = Replay(name, record, steps)
        self._name = name
        self._record = record
        self._connections = producer.connections
        self._thread = threading.get_ident()
        self._steps: dict[str, tuple[int, TaskResults | None]] = {}
        """Maps a step's id to its position and its task. An event has no task."""

    def send(
        self, producer: Producer, message: Outgoing, codec: Codec, task: TaskResults | None = None
    ) -> Receipt[Any]:
        self._check_thread(f"sent {message.destination.name}")
        if producer.connections.urls != self._connections.urls:
            raise ConfigError(
                f"{self.queue} sent {message.destination.name} through an app with another broker"
                " or store, so it cannot be a step. Send it from a task."
            )
        if task and task.handler.options.ack == "before":
            raise ConfigError(
                f'{message.destination.name} has ack="before", so a crash could lose it, and'
                f" {self.queue} would wait for ever. Remove ack, or enqueue it from a task."
            )
        if task and task.handler.options.debounce is not None:
            raise ConfigError(
                f"{message.destination.name} has debounce=, so another send could replace this step"
                f" of {self.queue}. Enqueue it from a task."
            )
        replay, envelope = self.replay, message.envelope
        envelope.id = replay.id_of(replay.position)
        self._steps.setdefault(envelope.id, (replay.position, task))
        replay.add_step(
            partial(self._difference, message, codec), partial(self._unsent_step, message, task)
        )
        return link(Receipt(envelope.id, envelope.tid), self)

    async def results(
        self, caller: Caller, receipts: Sequence[Receipt[Any]], timeout: float | None
    ) -> list[Any]:
        self._check_thread("waited")
        for receipt in receipts:
            if source_of(receipt) is not self:
                refuse_foreign_receipt(receipt)
        steps = [self._steps[receipt.id] for receipt in receipts]
        records = self.replay.wait_for_steps([position for position, _ in steps], timeout)
        return [task and task.decode(each) for (_, task), each in zip(steps, records, strict=True)]

    def sleep(self, seconds: float) -> None:
        self._check_thread("called sleep()")
        self.replay.sleep(seconds)

    def wait_for(self, cls: type, timeout: float | None) -> Any:
        self._check_thread("called wait_for()")
        event_type = event_type_of(cls)
        value = self.replay.wait_for_signal(event_type.spec.name, timeout).value
        return event_type.codec.decode(load_value(self._connections.blobs, value), value.headers)

    async def status(self, caller: Caller, receipt: Receipt[Any]) -> NoReturn:
        self._refuse("status()")

    async def cancel(self, caller: Caller, receipt: Receipt[Any]) -> NoReturn:
        self._refuse("cancel()")

    async def signal(self, caller: Caller, receipt: Receipt[Any], event: object) -> NoReturn:
        self._refuse("signal()")

    def _refuse(self, what: str) -> NoReturn:
        self._check_thread(f"called {what}")
        refuse_in_workflow(what)
        raise Suspended

    def _check_thread(self, what: str) -> None:
        if threading.get_ident() != self._thread or running_workflow.get() is not self:
            raise ConfigError(
                f"{self.queue} {what} from another thread, or after it had returned, so the order"
                " of its steps could change. Enqueue them from the function itself, and wait with"
                " results()."
            )

    def _unsent_step(self, message: Outgoing, task: TaskResults | None) -> UnsentStep:
        envelope, position, record = message.envelope, self.replay.position, self._record
        token = self.replay.token_of(position)
        if task is None:
            name, sent_at = envelope.id, envelope.published_at
            send = Send(name, self.queue, envelope.id, token, sent_at, record.keep)
        else:
            envelope.add_headers({SEND_HEADER: token})
            expiry = self._connections.features.expiry
            send = task.handler.send_of(envelope, expiry, default_keep=record.keep)
        # The stored arguments are only compared with a later run's, so `@app.headers` are left out.
        blobs, headers = self._connections.blobs, app_headers.strip(envelope.headers)
        arguments = store_value(blobs, send.queue, envelope.id, envelope.body, headers)
        step = Step(self._name, record.send, position, message.destination.name, arguments)
        return UnsentStep(message, send, step, is_event=task is None)

    def _difference(self, message: Outgoing, codec: Codec, recorded: Step) -> str | None:
        name, body = message.destination.name, message.envelope.body
        old_body = load_value(self._connections.blobs, recorded.arguments)
        if name == recorded.destination and (
            body == old_body
            or _payloads_agree(codec, message, old_body, recorded.arguments.headers)
        ):
            return None
        new, old = _shown(body, old_body), _shown(old_body, body)
        return f"is {name} {new}, but was {recorded.destination} {old} before."


def _payloads_agree(
    codec: Codec, new: Outgoing, old_body: bytes, old_headers: dict[str, str] | None
) -> bool:
    """Whether the fields that both payloads have decode to the same values."""
    fields, old_fields = decode_fields(new.envelope.body), decode_fields(old_body)
    merged = msgspec.json.encode({key: old_fields.get(key, value) for key, value in fields.items()})
    payload = codec.decode(new.envelope.body, new.envelope.headers)
    try:
        old = codec.decode(merged, old_headers)
        if difference(old, payload) is None:
            return True
        # The difference may be only that a nested class has gained a field.
        bodies = merged, codec.encode(old, sys.maxsize, {}), new.envelope.body
        merged = msgspec.json.encode(_with_added_fields(*map(msgspec.json.decode, bodies)))
        return difference(codec.decode(merged, old_headers), payload) is None
    except (InvalidMessage, InvalidPayload):
        return False


def _with_added_fields(old: Any, completed: Any, new: Any) -> Any:
    """Copy into `old` the fields of `new` that nested classes have gained. All three are JSON.

    `completed` is `old` with its defaults filled in. It tells such a field from a dict's new key.
    """
    if all(isinstance(each, dict) for each in (old, completed, new)):
        return old | {
            key: _with_added_fields(old[key], completed[key], new[key]) if key in old else new[key]
            for key in completed.keys() & new.keys()
        }
    if all(isinstance(each, list) and len(each) == len(old) for each in (old, completed, new)):
        return list(map(_with_added_fields, old, completed, new))
    return old


def _shown(body: bytes, other: bytes) -> str:
    """The body as text. A long one is cut to the part where it first differs from `other`."""
    differing = (at for at, (a, b) in enumerate(zip(body, other, strict=False)) if a != b)
    start = max(min(next(differing, 0) - _MAX_SHOWN // 2, len(body) - _MAX_SHOWN), 0)
    text = body[start : start + _MAX_SHOWN].decode(errors="ignore")
    return ("..." if start else "") + text + ("..." if start + _MAX_SHOWN < len(body) else "")


def sleep(duration: Duration) -> None:
    """Suspend the workflow for a while. The timer survives restarts, and holds no thread.

    Args:
        duration: Seconds, a timedelta, or text such as "3d".
    """
    _current_run("sleep()").sleep(to_seconds("duration", duration))


def wait_for(event: type[E], timeout: Duration | None = None) -> E:
    """Suspend the workflow until `receipt.signal()` gives it an event of this class, and return it.

    Args:
        event: An `@event` class. A signal that came early is kept, and each is taken once.
        timeout: How long to wait at most.

    Raises:
        TimeoutError: No such signal came in time.
    """
    seconds = None if timeout is None else to_seconds("timeout", timeout)
    signal: E = _current_run("wait_for()").wait_for(event, seconds)
    return signal


def _current_run(what: str) -> WorkflowRun:
    run: WorkflowRun | None = running_workflow.get()
    if run is None:
        raise ConfigError(
            f"{what} works only while a worker runs a function declared with @app.workflow."
            " Enqueue the workflow instead of calling it."
        )
    return run
