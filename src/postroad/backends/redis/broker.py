"""The Redis broker: declaring queues, sending messages and pruning what has expired."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import groupby

from postroad.backends.redis.connection import RedisConnection
from postroad.backends.redis.consumer import RedisConsumer
from postroad.backends.redis.direct import RedisDirectSender
from postroad.backends.redis.entries import to_lane, to_meta
from postroad.backends.redis.inspector import RedisInspector
from postroad.backends.redis.scripts import ScriptCall, milliseconds
from postroad.backends.redis.server import RedisServer
from postroad.backends.redis.store import RedisStore
from postroad.backends.shared.records import decode_queue, merged, to_json
from postroad.backends.shared.turns import tenant_at_send
from postroad.core.envelope import Outgoing
from postroad.core.errors import QueueFull
from postroad.core.log import log
from postroad.core.specs import EventSpec, QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class RedisBroker(Broker):
    features = Features(remote=True, tenant_turns=True)

    def __init__(self, server: RedisServer) -> None:
        self._server = server
        self._sending = RedisConnection(server)
        self._admin = RedisConnection(server)
        self.inspector = RedisInspector(server, self._admin)
        self.store = self._store = RedisStore(server)
        if not server.sentinels:
            self.direct_sender = RedisDirectSender(server, partial(self._to_send, "send"))
        self._subscriptions: dict[str, QueueSpec] = {}
        self._epochs: dict[str, str] = {}
        """The epoch in which this process last declared each subscription.

        The epoch is a value on the server that changes when the server has lost all its data.
        """

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        while queues:
            queues = await self._declare(queues, by_sender)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        try:
            await self._send("send", messages)
        except QueueFull as error:
            # A handler that cannot send cannot finish, and then the server would never drain.
            refused = _refused_when_full(messages)
            if len(refused) == len(messages):
                raise
            admitted = [message for at, message in enumerate(messages) if at not in refused]
            await self._send("send_when_full", admitted)
            return dict.fromkeys(sorted(refused), error)
        return {}

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> RedisConsumer:
        return RedisConsumer(self._server, sources, listener)

    async def prune(self) -> None:
        *_, topics = await self._admin.run(ScriptCall("catalog"))
        for topic in topics:
            while await self._admin.run(ScriptCall("trim", topic=topic.decode())):
                pass

    async def close(self) -> None:
        await self._sending.close()
        await self._admin.close()
        await self._store.close()
        await self._server.close()

    async def _send(self, script: str, messages: Sequence[Outgoing]) -> None:
        # The script stores nothing if the epoch has changed. Subscribe again, and then retry.
        while not await self._sending.run(self._to_send(script, messages), durably=True):
            await self.declare(list(self._subscriptions.values()), by_sender=True)

    async def _declare(self, queues: Sequence[QueueSpec], by_sender: bool) -> list[QueueSpec]:
        """Declare queues. Return those that another process changed meanwhile, for another try."""
        stored = await self._admin.run_all([ScriptCall("find_queue", queue=q.name) for q in queues])
        queues = [
            merged(decode_queue(known), queue, by_sender=by_sender) if known else queue
            for queue, known in zip(queues, stored, strict=True)
        ]
        calls = [
            self._to_declare(queue, known, by_sender)
            for queue, known in zip(queues, stored, strict=True)
        ]
        # If a failover lost a sender's subscription, the events that follow would miss it.
        replies = await self._admin.run_all(calls, durably=by_sender)
        changed = []
        for queue, reply in zip(queues, replies, strict=True):
            if reply is None:
                changed.append(queue)
            elif queue.events:
                epoch, is_behind = reply
                if is_behind:
                    await self._catch_up(queue, by_sender)
                self._remember(queue, epoch.decode())
        return changed

    def _to_declare(self, queue: QueueSpec, known: bytes | None, by_sender: bool) -> ScriptCall:
        return ScriptCall(
            "declare",
            queue=_describe_queue(queue),
            known=known and known.decode(),
            events=list(map(_describe_event, queue.events)),
            start=repr(max(queue.start, 0)) if queue.events and queue.start is not None else None,
            epoch=self._epochs.get(queue.name),
            by_sender=by_sender,
        )

    async def _catch_up(self, queue: QueueSpec, by_sender: bool) -> None:
        """Copy past events from the log into a new subscription, one batch at a time."""
        events = list(map(_describe_event, queue.events))
        topics = sorted({event.topic for event in queue.events})
        step = ScriptCall(
            "catch_up", queue=queue.name, events=events, topics=topics, by_sender=by_sender
        )
        while await self._admin.run(step):
            pass

    def _remember(self, queue: QueueSpec, epoch: str) -> None:
        if self._epochs.get(queue.name, epoch) != epoch:
            log.warning("%s lost its data, so %s is subscribed again", self._server.url, queue.name)
        self._subscriptions[queue.name], self._epochs[queue.name] = queue, epoch

    def _to_send(self, script: str, messages: Sequence[Outgoing]) -> ScriptCall:
        """Encode the messages as runs. A run is consecutive messages with the same destination."""
        runs: list[dict[str, object]] = []
        raw: list[bytes] = []
        now = time.time()
        for destination, group in groupby(messages, lambda message: message.destination):
            run = list(group)
            is_event = isinstance(destination, EventSpec)
            if isinstance(destination, EventSpec):
                runs.append({"event": _describe_event(destination), "count": len(run)})
            else:
                runs.append({"queue": _describe_queue(destination), "count": len(run)})
                if destination.tenant:
                    # None is sent as false, because Lua would take JSON's null for true.
                    tenants = map(tenant_at_send, run)
                    runs[-1]["tenants"] = [False if name is None else name for name in tenants]
            for message in run:
                envelope = message.envelope
                # Send a delay instead of a due time, so that our clock need not match the server's.
                delay = 0 if message.due is None else milliseconds(message.due - now)
                timing = b"%a" % (envelope.published_at if is_event else delay)
                raw += to_meta(envelope), envelope.body, to_lane(envelope.key).encode(), timing
        epochs = set(self._epochs.values()) if any("event" in run for run in runs) else ()
        return ScriptCall(script, *raw, runs=runs, epochs=epochs, by_sender=True)


def _refused_when_full(messages: Sequence[Outgoing]) -> set[int]:
    """The indexes of the messages that may not go past maxmemory.

    Only a handler's sends may, and only if no earlier message with the same key is refused.
    """
    refused: set[int] = set()
    blocked_keys: set[str] = set()
    for at, message in enumerate(messages):
        key = message.envelope.key
        if message.envelope.parent_id is None or key in blocked_keys:
            refused.add(at)
            if key is not None:
                blocked_keys.add(key)
    return refused


def _describe_queue(queue: QueueSpec) -> dict[str, object]:
    return {"name": queue.name, "spec": to_json(queue), "ordered": int(queue.ordered)}


def _describe_event(event: EventSpec) -> dict[str, object]:
    retention = milliseconds(event.retention)
    return {
        "name": event.name,
        "spec": to_json(event),
        "topic": event.topic,
        "retention": retention,
    }
