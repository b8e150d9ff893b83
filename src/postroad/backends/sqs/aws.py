"""Requests to AWS: off the I/O thread, bounded in time, and failing with our own errors."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from postroad.backends.sqs.address import Address
from postroad.backends.sqs.failures import Busy, from_answer, from_exception
from postroad.backends.sqs.threads import Threads
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.rng import rng

T = TypeVar("T")
R = TypeVar("R")
Record = dict[str, Any]
"""A request, an answer or a part of one, as botocore has it."""

BATCH = 10
_SILENCE = 5
"""Seconds without a byte after which a connection is taken for dead."""
_PATIENCE = 30
"""For what no socket's timeout covers, such as finding credentials and resolving names."""
_PAUSES = (0.05, 0.2, 0.8)
"""At most this long before each further try of a request that met a passing fault."""
_BATCHES_AT_ONCE = 8
_STEPS_AT_ONCE = 4
_BATCH_BYTES = 256 * 2**10
"""What every queue and topic takes. A larger message goes alone."""


class Aws:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._threads = Threads()
        self._making = threading.Lock()
        self._session: Any = None
        self._clients: dict[tuple[str, int], Any] = {}

    async def call(self, action: str, **request: Any) -> Record:
        """`action` is a service and an operation, such as sqs:GetQueueUrl."""
        for pause in _PAUSES:
            try:
                return await self._call_once(action, request)
            except Busy:
                await _rest(pause)
            if request.get("WaitTimeSeconds"):  # A poll's caller counts on when it ends.
                request = request | {"WaitTimeSeconds": 1}
        return await self._call_once(action, request)

    async def list_all(self, action: str, field: str, **request: Any) -> list[Any]:
        found = []
        while True:
            page = await self.call(action, **request)
            found += page.get(field, [])
            if not page.get("NextToken"):
                return found
            request["NextToken"] = page["NextToken"]

    async def batch(
        self, action: str, field: str, entries: Sequence[Record], **request: Any
    ) -> list[Exception | None]:
        """Any number of entries, in no order. Return what became of each."""
        errors: dict[int, Exception] = {}
        batches = _batches(entries)
        fatal: list[Exception] = []

        async def work_off() -> None:
            for batch in batches:
                if not fatal:  # Or each batch would wait out a dead connection in turn.
                    try:
                        await self._send_batch(action, field, batch, request, errors)
                    except Exception as error:
                        fatal.append(error)
                    else:
                        continue
                errors.update(dict.fromkeys(batch, fatal[0]))

        await asyncio.gather(*(work_off() for _ in entries[:_BATCHES_AT_ONCE]))
        return [errors.get(at) for at in range(len(entries))]

    def close(self) -> None:
        self._threads.close()
        self._clients.clear()

    async def _send_batch(
        self,
        action: str,
        field: str,
        batch: dict[int, Record],
        request: Record,
        errors: dict[int, Exception],
    ) -> None:
        """Entries leave `batch` as they get their last answer."""
        for pause in (*_PAUSES, None):
            numbered = [{"Id": str(at), **entry} for at, entry in batch.items()]
            answer = await self.call(action, **request, **{field: numbered})
            for at, error in self._verdicts(action, answer, list(batch)).items():
                if pause is None or not isinstance(error, Busy):
                    del batch[at]
                    errors.update({at: error} if error else {})
            if pause is None or not batch:
                return
            await _rest(pause)

    def _verdicts(self, action: str, answer: Record, ids: list[int]) -> dict[int, Exception | None]:
        request = f"{action} on {self.address}"
        verdicts: dict[int, Exception | None]
        verdicts = dict.fromkeys(ids, Busy(f"{request} left an entry unanswered."))
        for entry in answer.get("Successful", ()):
            verdicts[int(entry["Id"])] = None
        for entry in answer.get("Failed", ()):
            verdicts[int(entry["Id"])] = from_answer(
                request, entry["Code"], entry.get("Message", ""), our_fault=entry["SenderFault"]
            )
        return verdicts

    async def _call_once(self, action: str, request: Record) -> Record:
        wait = request.get("WaitTimeSeconds", 0)
        try:
            async with asyncio.timeout(wait + _PATIENCE):
                return await self._threads.run(partial(self._perform, action, wait, request))
        except TimeoutError:
            raise Unavailable(f"{action} on {self.address} got no answer in time.") from None

    def _perform(self, action: str, wait: int, request: Record) -> Record:
        from botocore import xform_name

        service, _, operation = action.partition(":")
        try:
            client = self._client(service, wait)
            answer: Record = getattr(client, xform_name(operation))(**request)
        except Exception as cause:
            error = from_exception(f"{action} on {self.address}", cause)
            # The idle connections are likely to be dead too, and a client that was made without
            # credentials never looks for them again.
            if type(error) in (Unavailable, ConfigError):
                self._clients.clear()
            raise error from None
        return answer

    def _client(self, service: str, wait: int) -> Any:
        """One for each length of poll, since a client has one timeout."""
        import botocore.session
        from botocore.config import Config

        with self._making:
            if client := self._clients.get((service, wait)):
                return client
            if self._session is None:
                self._session = botocore.session.Session(profile=self.address.profile)
            config = Config(
                connect_timeout=_SILENCE,
                read_timeout=wait + _SILENCE,
                retries={"mode": "standard", "total_max_attempts": 1},
                max_pool_connections=1_000,
                parameter_validation=False,
            )
            try:
                client = self._clients[service, wait] = self._session.create_client(
                    service,
                    region_name=self.address.region or os.environ.get("AWS_REGION") or None,
                    endpoint_url=self.address.endpoint_url,
                    config=config,
                )
            except ValueError:
                raise ConfigError(
                    f"The endpoint of {self.address} is not a URL. Write it like"
                    " http://localhost:4566, in ?endpoint_url= or AWS_ENDPOINT_URL."
                ) from None
            return client


async def side_by_side(step: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """A few at a time, since AWS throttles requests about queues long before those of messages."""
    results: list[R] = []
    for at in range(0, len(items), _STEPS_AT_ONCE):
        steps = map(step, items[at : at + _STEPS_AT_ONCE])
        for answer in await asyncio.gather(*steps, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            results.append(answer)
    return results


def require_boto(scheme: str) -> None:
    """Without importing it, which is slow and so waits for the first request."""
    if find_spec("botocore") is None:
        raise ConfigError(
            f"{scheme} needs the boto3 package, which is not installed. Install Postroad with its"
            " 'sqs' extra: postroad[sqs]."
        )


def size_of(part: object) -> int:
    """At least what AWS counts for an entry: the bytes of all its names and values."""
    if isinstance(part, dict):
        return sum(len(name) + size_of(value) for name, value in part.items())
    text = str(part)
    return len(text) if text.isascii() else len(text.encode())


def _batches(entries: Sequence[Record]) -> Iterator[dict[int, Record]]:
    batch: dict[int, Record] = {}
    room = _BATCH_BYTES
    for at, entry in enumerate(entries):
        size = size_of(entry)
        if batch and (len(batch) == BATCH or size > room):
            yield batch
            batch, room = {}, _BATCH_BYTES
        batch[at] = entry
        room -= size
    if batch:
        yield batch


async def _rest(at_most: float) -> None:
    await asyncio.sleep(at_most * rng.uniform(0.5, 1))
