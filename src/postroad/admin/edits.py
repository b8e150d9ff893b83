"""The headers of a dead letter whose payload an operator has edited.

The edited message may fail too, so it carries the payload that it was first sent with. A small one
travels in a header. A larger one is a record in the store, and the header has that record's name.
"""

import base64
import json
import zlib
from contextlib import suppress
from typing import Any

import msgspec

from postroad.client.connections import Connections
from postroad.core.blob_refs import PREFIX
from postroad.core.codec.models import UNSET_HEADER
from postroad.core.envelope import MAX_BODY_BYTES, MAX_HEADER_BYTES, Envelope, new_id
from postroad.core.errors import InvalidMessage, InvalidPayload
from postroad.core.rng import rng
from postroad.core.specs import QueueSpec
from postroad.core.tenants import TENANT
from postroad.ports.records import Record, RecordWrite
from postroad.runtime.threads import run_blocking

ORIGINAL_HEADER = "originalpayload"
_RECORD_PREFIX = "original "
_RECORD_RETENTION = 90 * 86_400


async def headers_after_edit(
    connections: Connections, queue: QueueSpec, before: Envelope, body: bytes
) -> dict[str, str]:
    """The headers for a copy of `before` that has this body. A later edit keeps the original."""
    headers = dict(before.headers or {})
    if ORIGINAL_HEADER not in headers:
        headers[ORIGINAL_HEADER] = await _save_original(connections, queue, before.body)
    if UNSET_HEADER in headers:
        headers[UNSET_HEADER] = _still_unset(headers[UNSET_HEADER], before.body, body)
    headers.pop(TENANT, None)  # The edit may change the tenant, so the worker must read the body.
    return headers


async def read_original(connections: Connections, envelope: Envelope) -> bytes | None:
    """The body that an edited message was first sent with. None if that is not known."""
    header = (envelope.headers or {}).get(ORIGINAL_HEADER, "")
    if header.startswith(_RECORD_PREFIX) and header.isprintable() and connections.store:
        [record] = (await connections.store.records.read([header[:100]])).records
        return _unpack(msgspec.json.decode(record.value)) if record else None
    return original_in(envelope)


def original_in(envelope: Envelope) -> bytes | None:
    """Like `read_original`, for an original that is small enough to be in the message."""
    header = (envelope.headers or {}).get(ORIGINAL_HEADER)
    return _unpack(header) if header else None


async def _save_original(connections: Connections, queue: QueueSpec, body: bytes) -> str:
    if body.startswith(PREFIX) and connections.blobs:  # The edit releases the blob.
        with suppress(InvalidMessage, FileNotFoundError):
            body = await run_blocking(connections.blobs.fetch, body)
    packed = base64.b64encode(await run_blocking(zlib.compress, body)).decode()
    if len(packed) <= MAX_HEADER_BYTES and len(body) <= MAX_BODY_BYTES:
        return packed
    if connections.store is None or len(body) > MAX_BODY_BYTES:
        raise InvalidPayload(
            f"Nothing was sent, since the edit would destroy the original payload of {len(body):,}"
            f" bytes. Keeping it needs a store, and a size of at most {MAX_BODY_BYTES:,}. Send the"
            " new payload with `postroad enqueue`, which leaves this letter as it is."
        )
    name = f"{_RECORD_PREFIX}{new_id()}"
    record = Record(rng.getrandbits(52), msgspec.json.encode(packed))
    app = queue.name.partition(".")[0]
    write = RecordWrite(name, None, record, app, queue.name, keep=_RECORD_RETENTION)
    await connections.store.records.write([write])
    return name


def _unpack(packed: str) -> bytes | None:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(packed), MAX_BODY_BYTES)
    except (ValueError, zlib.error):  # Any producer can set a header.
        return None


def _still_unset(header: str, before: bytes, after: bytes) -> str:
    """Take the edited fields out of the header that lists the fields which the sender left unset.

    Otherwise a handler that uses Pydantic's `exclude_unset` would not see the edit.
    """
    try:
        old, new = json.loads(before), json.loads(after)
        entries = [
            (
                path,
                [
                    name
                    for name in names
                    if _value_at(old, *path, name) == _value_at(new, *path, name)
                ],
            )
            for path, names in json.loads(header)
        ]
    except (ValueError, TypeError, RecursionError):
        return "[]"
    return msgspec.json.encode(entries).decode()


def _value_at(value: Any, *path: str | int) -> Any:
    """The JSON value at a path of Python names, whose aliases may be in camel case."""
    for step in path:
        if isinstance(value, list):
            value = dict(enumerate(value))
        members = value.items() if isinstance(value, dict) else ()
        value = next(
            (each for name, each in members if _normalised(name) == _normalised(step)), ...
        )
    return value


def _normalised(name: str | int) -> str:
    return str(name).lower().replace("_", "").replace("-", "")
