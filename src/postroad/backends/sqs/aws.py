"""Making requests to AWS, with timeouts, retries and batching."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

from postroad.backends.sqs.address import SQSAddress
from postroad.backends.sqs.errors import TransientError, from_error_code, from_exception
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.rng import rng
from postroad.runtime.threads import run_blocking

T = TypeVar("T")
R = TypeVar("R")
AWSDict = dict[str, Any]
"""A request, a response or a part of one, in botocore's format."""

MAX_BATCH_ENTRIES = 10
_SOCKET_TIMEOUT = 5
"""A connection that is silent for this many seconds is considered dead."""
_REQUEST_TIMEOUT = 30
"""This limits what no socket timeout covers, such as finding credentials and resolving names."""
_RETRY_DELAYS = (0.05, 0.2, 0.8)
"""The longest wait before each retry of a request that met a transient error."""
_MAX_CONCURRENT_BATCHES = 8
_MAX_CONCURRENT_STEPS = 4
_MAX_BATCH_BYTES = 256 * 2**10
"""Every queue and topic accepts a batch of this size. A larger message is sent on its own."""


class AWSClient:
    """An async client for SQS and SNS. It runs botocore in threads and raises our own errors."""

    def __init__(self, address: SQSAddress) -> None:
        self.address = address
        self._client_lock = threading.Lock()
        self._session: Any = None
        self._clients: dict[tuple[str, int], Any] = {}

    async def call(self, action: str, **request: Any) -> AWSDict:
        """Make a request, retrying transient errors. An `action` looks like "sqs:GetQueueUrl"."""
        for delay in _RETRY_DELAYS:
            try:
                return await self._call_once(action, request)
            except TransientError:
                await _sleep_with_jitter(delay)
            # The caller of a long poll relies on when it ends, so it must not start over.
            if request.get("WaitTimeSeconds"):
                request = request | {"WaitTimeSeconds": 1}
        return await self._call_once(action, request)

    async def list_all(self, action: str, field: str, **request: Any) -> list[Any]:
        """Return the items in `field` from every page of a listing."""
        items = []
        while True:
            page = await self.call(action, **request)
            items += page.get(field, [])
            if not page.get("NextToken"):
                return items
            request["NextToken"] = page["NextToken"]

    async def batch(
        self, action: str, field: str, entries: Sequence[AWSDict], **request: Any
    ) -> list[Exception | None]:
        """Send any number of entries in batches, in no particular order.

        `field` is the request's name for its entries. Returns an error or None for each entry.
        """
        errors: dict[int, Exception] = {}
        batches = _split_into_batches(entries)
        fatal: list[Exception] = []

        async def send_batches() -> None:
            for batch in batches:
                # After a request fails, the remaining batches fail with the same error. Otherwise
                # each would wait in turn for a dead connection to time out.
                if not fatal:
                    try:
                        await self._send_batch(action, field, batch, request, errors)
                    except Exception as error:
                        fatal.append(error)
                    else:
                        continue
                errors.update(dict.fromkeys(batch, fatal[0]))

        await asyncio.gather(*(send_batches() for _ in entries[:_MAX_CONCURRENT_BATCHES]))
        return [errors.get(index) for index in range(len(entries))]

    def close(self) -> None:
        self._clients.clear()

    async def _send_batch(
        self,
        action: str,
        field: str,
        batch: dict[int, AWSDict],
        request: AWSDict,
        errors: dict[int, Exception],
    ) -> None:
        """Send one batch, retrying the entries that meet a transient error.

        An entry is removed from `batch` once its result is final, and added to `errors` if it
        failed.
        """
        for delay in (*_RETRY_DELAYS, None):
            numbered = [{"Id": str(index), **entry} for index, entry in batch.items()]
            response = await self.call(action, **request, **{field: numbered})
            for index, error in self._entry_errors(action, response, list(batch)).items():
                if delay is None or not isinstance(error, TransientError):
                    del batch[index]
                    if error:
                        errors[index] = error
            if delay is None or not batch:
                return
            await _sleep_with_jitter(delay)

    def _entry_errors(
        self, action: str, response: AWSDict, ids: list[int]
    ) -> dict[int, Exception | None]:
        request = f"{action} on {self.address}"
        errors: dict[int, Exception | None]
        errors = dict.fromkeys(ids, TransientError(f"{request} left an entry unanswered."))
        for entry in response.get("Successful", ()):
            errors[int(entry["Id"])] = None
        for entry in response.get("Failed", ()):
            errors[int(entry["Id"])] = from_error_code(
                request,
                entry["Code"],
                entry.get("Message", ""),
                is_sender_fault=entry["SenderFault"],
            )
        return errors

    async def _call_once(self, action: str, request: AWSDict) -> AWSDict:
        wait = request.get("WaitTimeSeconds", 0)
        try:
            async with asyncio.timeout(wait + _REQUEST_TIMEOUT):
                return await run_blocking(self._call_blocking, action, wait, request)
        except TimeoutError:
            raise Unavailable(f"{action} on {self.address} got no answer in time.") from None

    def _call_blocking(self, action: str, wait: int, request: AWSDict) -> AWSDict:
        from botocore import xform_name

        service, _, operation = action.partition(":")
        try:
            client = self._client(service, wait)
            response: AWSDict = getattr(client, xform_name(operation))(**request)
        except Exception as cause:
            error = from_exception(f"{action} on {self.address}", cause)
            # Start over with new clients. Their idle connections are probably dead too, and a
            # client that was created without credentials never looks for them again.
            if type(error) in (Unavailable, ConfigError):
                self._clients.clear()
            raise error from None
        return response

    def _client(self, service: str, wait: int) -> Any:
        """Return a cached client. Its timeout is fixed, so each long poll duration has its own."""
        import botocore.session
        from botocore.config import Config

        with self._client_lock:
            if client := self._clients.get((service, wait)):
                return client
            if self._session is None:
                self._session = botocore.session.Session(profile=self.address.profile)
            config = Config(
                connect_timeout=_SOCKET_TIMEOUT,
                read_timeout=wait + _SOCKET_TIMEOUT,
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


async def map_concurrently(step: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """Await `step` for each item, a few at a time.

    AWS throttles requests that manage queues long before those that move messages.
    """
    results: list[R] = []
    for index in range(0, len(items), _MAX_CONCURRENT_STEPS):
        steps = map(step, items[index : index + _MAX_CONCURRENT_STEPS])
        for result in await asyncio.gather(*steps, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


def require_boto(scheme: str) -> None:
    """Check that botocore is installed. Importing it is slow, so that waits for a request."""
    if find_spec("botocore") is None:
        raise ConfigError(
            f"{scheme} needs the boto3 package, which is not installed. Install Postroad with its"
            " 'sqs' extra: postroad[sqs]."
        )


def size_of(part: object) -> int:
    """An upper bound on an entry's size as AWS counts it: the bytes of all names and values."""
    if isinstance(part, dict):
        return sum(len(name) + size_of(value) for name, value in part.items())
    text = str(part)
    return len(text) if text.isascii() else len(text.encode())


def _split_into_batches(entries: Sequence[AWSDict]) -> Iterator[dict[int, AWSDict]]:
    batch: dict[int, AWSDict] = {}
    bytes_left = _MAX_BATCH_BYTES
    for index, entry in enumerate(entries):
        size = size_of(entry)
        if batch and (len(batch) == MAX_BATCH_ENTRIES or size > bytes_left):
            yield batch
            batch, bytes_left = {}, _MAX_BATCH_BYTES
        batch[index] = entry
        bytes_left -= size
    if batch:
        yield batch


async def _sleep_with_jitter(max_delay: float) -> None:
    await asyncio.sleep(max_delay * rng.uniform(0.5, 1))
