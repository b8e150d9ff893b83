"""Values that records hold. A large one is kept in a blob that its record owns."""

from postroad.client.blobs import OFFLOAD_OVER, Blobs
from postroad.core.blob_refs import PREFIX
from postroad.core.errors import ConfigError
from postroad.core.results.record import StoredValue

_PREFIX = PREFIX.decode()


def store_value(
    blobs: Blobs | None, queue: str, record: str, body: bytes, headers: dict[str, str] | None
) -> StoredValue:
    """Prepare a value for the record with this name. This blocks if the value needs a blob."""
    if blobs and len(body) > OFFLOAD_OVER:
        body = blobs.store_for_record(queue.partition(".")[0], record, body)
    return StoredValue(body.decode(), headers or None)


def needs_blob(blobs: Blobs | None, body: bytes) -> bool:
    return blobs is not None and len(body) > OFFLOAD_OVER


def load_value(blobs: Blobs | None, value: StoredValue) -> bytes:
    """Return the value's JSON. This blocks if the value is in a blob."""
    if not is_in_blob(value):
        return value.body.encode()
    if blobs is None:
        raise ConfigError("The value is stored as a blob. Set POSTROAD_BLOBS for this process.")
    return blobs.fetch(value.body.encode())


def is_in_blob(value: StoredValue | None) -> bool:
    return value is not None and value.body.startswith(_PREFIX)
