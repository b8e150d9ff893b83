"""The results of one task, as its receipts read and change them outside a workflow."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from postroad.client.batch import open_batches
from postroad.client.producer import Producer
from postroad.client.receipt import Receipt, refuse_foreign_receipt, source_of
from postroad.client.registry import Registry
from postroad.client.results.tracker import ResultTracker
from postroad.client.results.values import is_in_blob, load_value, needs_blob, store_value
from postroad.core.envelope import new_id
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.events import event_type_of
from postroad.core.handler import TaskHandler
from postroad.core.message import handled_message, refuse_in_workflow
from postroad.core.results import transitions, workflows
from postroad.core.results.record import Result, Signal, record_name
from postroad.core.results.status import Status, TaskFailed, status_of
from postroad.core.text import counted
from postroad.runtime.callers import Caller

_LAST_READ_TIMEOUT = 1.0

_Found = dict[ResultTracker, dict[str, Result | None]]
"""Records by their app's tracker and their name."""


class TaskResults:
    """Carries out the methods of one task's receipts. It is their `Source`."""

    def __init__(self, registry: Registry, handler: TaskHandler) -> None:
        self.registry = registry
        self.handler = handler
        self._queue = handler.spec.name

    async def status(self, caller: Caller, receipt: Receipt[Any]) -> Status[Any]:
        tracker = (await self._producer(caller, "status()")).results
        (record,) = await caller.on_io_thread(tracker.read([self._name(receipt)]))
        return await self._status(caller, record)

    async def cancel(self, caller: Caller, receipt: Receipt[Any]) -> Status[Any]:
        producer = await self._producer(caller, "cancel()")
        record = await producer.change_record(caller, (self._name(receipt), transitions.cancel))
        return await self._status(caller, record)

    async def signal(self, caller: Caller, receipt: Receipt[Any], event: object) -> None:
        producer, name = await self._producer(caller, "signal()"), self._name(receipt)
        if not self.handler.options.is_workflow:
            raise ConfigError(
                f"{self._queue} is a task, and only a workflow takes signals. Declare it with"
                " @app.workflow."
            )
        if isinstance(event, type):
            raise ConfigError(
                f"{event.__name__} is a class. Give an instance: {event.__name__}(...)."
            )
        event_type, blobs = event_type_of(type(event)), producer.connections.blobs
        headers: dict[str, str] = {}
        body = event_type.codec.encode(event, producer.connections.value_limit, headers)
        store = partial(store_value, blobs, self._queue, name, body, headers)
        value = await caller.run_blocking(store) if needs_blob(blobs, body) else store()
        add = partial(workflows.add_signal, Signal(new_id(), event_type.spec.name, value))
        if await producer.change_record(caller, (name, add)) is None:
            raise TaskFailed(Status("unknown"), self._describe(receipt))

    async def results(
        self, caller: Caller, receipts: Sequence[Receipt[Any]], timeout: float | None
    ) -> list[Any]:
        refuse_foreign_receipt(receipts[0])
        if message := handled_message.get():
            raise ConfigError(
                f"The handler of {message.queue} waits for {self._queue}, which may need the very"
                " worker that is waiting. Declare it with @app.workflow instead."
            )
        sources = [_task_results_of(receipt) for receipt in receipts]
        trackers = {source: source._require_producer().results for source in set(sources)}
        names = defaultdict(list)
        for source, receipt in zip(sources, receipts, strict=True):
            if receipt._is_held_back and receipt._is_held_back():
                source._refuse_to_wait(receipt)
            names[trackers[source]].append(source._name(receipt))
        await _confirm_open_batches(caller)
        found = await caller.on_io_thread(_until_ended(names, timeout))
        if found is None:
            what = self._describe(receipts[0])
            if len(receipts) > 1:
                what = f"At least one of {counted(len(receipts), 'message')}"
            raise TimeoutError(f"{what} has not ended within {timeout:g} s.")
        return [
            await source._value(caller, receipt, found[trackers[source]][source._name(receipt)])
            for source, receipt in zip(sources, receipts, strict=True)
        ]

    async def attach(self, caller: Caller, receipt: Receipt[Any], name: str, body: bytes) -> None:
        """Keep a JSON body in the message's record. This joins the caller's transaction."""
        producer, record = await self._producer(caller, "attach()"), self._name(receipt)
        blobs = producer.connections.blobs
        value = await caller.run_blocking(store_value, blobs, self._queue, record, body, None)
        await producer.change_record(caller, (record, partial(transitions.attach, name, value)))

    async def status_and_attachments(
        self, caller: Caller, receipt: Receipt[Any]
    ) -> tuple[Status[Any], dict[str, bytes]]:
        """Unlike `status`, this also finds a send of the caller's own open transaction."""
        producer, name = await self._producer(caller, "get_result()"), self._name(receipt)
        record = await _read_with_own_writes(caller, producer, name)
        bodies = {
            label: await caller.run_blocking(load_value, producer.connections.blobs, value)
            for label, value in (record.attachments if record else {}).items()
        }
        return await self._status(caller, record), bodies

    def decode(self, record: Result) -> Any:
        """The return value in a done record. This blocks if the value is in a blob."""
        codec = self.handler.result_codec
        if record.value is not None:
            body = load_value(self.registry.connections().blobs, record.value)
            return codec.decode(body, record.value.headers)
        if codec.annotation() in (None, type(None)):
            return None
        raise RuntimeError(
            f"{self._queue} {record.id} is done, but its return value was not stored: its worker"
            " died after the work was committed, or a middleware skipped the call."
        )

    async def _value(self, caller: Caller, receipt: Receipt[Any], record: Result | None) -> Any:
        if record is None and self.registry.producer().is_in_transaction(caller):
            self._refuse_to_wait(receipt)
        if record is None or record.state != "done":
            raise TaskFailed(await self._status(caller, record), self._describe(receipt))
        return await self._decode(caller, record)

    async def _status(self, caller: Caller, record: Result | None) -> Status[Any]:
        value = await self._decode(caller, record) if record and record.value else None
        return status_of(record, self.registry.producer().results.store.now(), value)

    async def _decode(self, caller: Caller, record: Result) -> Any:
        if is_in_blob(record.value):
            return await caller.run_blocking(self.decode, record)
        return self.decode(record)

    async def _producer(self, caller: Caller, what: str) -> Producer:
        """The producer, once the records of the caller's open batches are stored."""
        refuse_in_workflow(what)
        producer = self._require_producer()
        await _confirm_open_batches(caller)
        return producer

    def _require_producer(self) -> Producer:
        producer = self.registry.producer()
        producer.connections.require_store(f"{self._queue} has keep_result=, which")
        return producer

    def _refuse_to_wait(self, receipt: Receipt[Any]) -> NoReturn:
        raise ConfigError(
            f"{self._describe(receipt)} is not certain to be sent before the open transaction or"
            " batch has ended. Wait for its result after that block."
        )

    def _name(self, receipt: Receipt[Any]) -> str:
        return record_name(self._queue, receipt.id)

    def _describe(self, receipt: Receipt[Any]) -> str:
        return f"{self._queue} {receipt.id}"


async def _read_with_own_writes(caller: Caller, producer: Producer, name: str) -> Result | None:
    outbox, record = producer.connections.outbox, None
    with suppress(ConfigError):  # The transaction is on another database than the store.
        if producer.is_in_transaction(caller):
            # On SQLite, the transaction may hold a lock that our own connection would wait for.
            # On PostgreSQL it is asked last, because its snapshot may be old.
            if not outbox or outbox.dialect != "SQLite":
                (record,) = await caller.on_io_thread(producer.results.read([name]))
            return record or await producer.change_record(caller, (name, lambda found, _: found))
    (record,) = await caller.on_io_thread(producer.results.read([name]))
    return record


async def _confirm_open_batches(caller: Caller) -> None:
    """Wait until the caller's batched sends are stored, so that none of them shows as unknown."""
    for batch in open_batches.get():
        await batch.catch_up(caller, allowed=0)


def _task_results_of(receipt: Receipt[Any]) -> TaskResults:
    source = source_of(receipt)
    if not isinstance(source, TaskResults):
        raise ConfigError(f"{receipt.id} is a step. Only its workflow can wait for this receipt.")
    return source


async def _until_ended(
    names: Mapping[ResultTracker, list[str]], timeout: float | None
) -> _Found | None:
    """The records, or None if the time is up first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            return await _ask_each(names, lambda tracker, own: tracker.until_ended(own))
    # A timeout of 0, or one shorter than a read, must still return what has ended already.
    with suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(_LAST_READ_TIMEOUT):
            found = await _ask_each(names, lambda tracker, own: tracker.read(own))
        records = (record for by_name in found.values() for record in by_name.values())
        if all(record is None or record.has_ended for record in records):
            return found
    return None


async def _ask_each(
    names: Mapping[ResultTracker, list[str]],
    ask: Callable[[ResultTracker, list[str]], Coroutine[Any, Any, list[Result | None]]],
) -> _Found:
    """Ask all trackers at once. One app's results could expire during the wait for another's."""
    tasks = [asyncio.create_task(ask(tracker, own)) for tracker, own in names.items()]
    try:
        answers = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return {
        tracker: dict(zip(own, records, strict=True))
        for (tracker, own), records in zip(names.items(), answers, strict=True)
    }
