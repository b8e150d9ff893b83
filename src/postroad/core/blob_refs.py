"""Blob references, and the digests of fields by which `once` recognises duplicates."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from postroad.core.envelope import MAX_LABEL_BYTES, StoredLetter
from postroad.core.errors import InvalidMessage

PREFIX = b'{"$postroad_blob":'
"""A body that starts with these bytes is a `Reference` to a blob."""
OWNED = "record/"
"""Starts the address of a blob that is kept for a record, and not for a message."""

decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Reference(Struct):
    """The small body that travels in place of one that is stored as a blob."""

    address: str = msgspec.field(name="$postroad_blob")
    sha256: str
    size: int
    fields: dict[str, str | None]
    """The `digest` of each field, so that `once` need not fetch the blob."""


def read_reference(body: bytes) -> Reference:
    try:
        return msgspec.json.decode(body, type=Reference)
    except (ValueError, RecursionError) as error:
        raise InvalidMessage(f"The body is not a valid blob reference: {error}") from None


def is_owned_by_record(body: bytes) -> bool:
    """Whether the body refers to a record's blob, as a workflow's wake message may."""
    return body.startswith(PREFIX + f'"{OWNED}'.encode())


def addresses_in(letters: Iterable[StoredLetter]) -> set[str]:
    """The addresses of the blobs that these dead letters refer to."""
    addresses = set()
    for letter in letters:
        if letter.envelope.body.startswith(PREFIX):
            with suppress(InvalidMessage):
                addresses.add(read_reference(letter.envelope.body).address)
    return addresses


def digest(field: msgspec.Raw) -> str | None:
    """A short text that identifies a field's value, however its JSON was written. None for null."""
    try:
        value = msgspec.json.decode(field)
    except (ValueError, RecursionError):
        return hashlib.sha256(field).hexdigest()
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()
    if len(text) <= MAX_LABEL_BYTES and text.isprintable():
        return text
    return hashlib.sha256(text.encode()).hexdigest()


def digest_of_fields(body: bytes, fields: list[str]) -> str | None:
    """One digest for one or more fields of a body. None if none of them has a value."""
    return join_digests([digest_of(body, field) for field in fields])


def join_digests(digests: list[str | None]) -> str | None:
    if len(digests) == 1 or all(each is None for each in digests):
        return digests[0]
    return digest(msgspec.Raw(msgspec.json.encode(digests)))


def digest_of(body: bytes, field: str) -> str | None:
    """The digest of a body's field. None if it is missing or null, or the body is not an object."""
    try:
        if body.startswith(PREFIX):
            return read_reference(body).fields.get(field)
        return digest(decode_fields(body)[field])
    except (KeyError, ValueError, RecursionError):
        return None
