"""Finding out which tenant a message belongs to.

A tenant's name is its field's value as text. A hash stands in for a value that is long or not
printable, as `blob_refs.digest` decides.
Messages in which the field is null or missing all belong to the tenant with the empty name.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from postroad.core.blob_refs import PREFIX, decode_fields, digest, join_digests, read_reference
from postroad.core.envelope import MAX_LABEL_BYTES, Envelope
from postroad.core.fields import split_fields, to_key_value

TENANT = "tenantname"
"""The header with the tenant of a task's message. Events have none, because each subscription
chooses its own field. Messages from other programs and from older code have none either."""


def stated_tenant(envelope: Envelope) -> str | None:
    """The tenant that the sender has put in the header, if it has."""
    tenant = envelope.headers.get(TENANT) if envelope.headers else None
    is_name = tenant is not None and len(tenant) <= MAX_LABEL_BYTES and tenant.isprintable()
    return tenant if is_name else None


def tenant_of_call(fields: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    values = (arguments.get(name, defaults.get(name)) for name in split_fields(fields))
    return join_digests([_digest_of_value(value) for value in values]) or ""


def tenant_in_body(fields: str, body: bytes, defaults: Mapping[str, Any]) -> str:
    """The same name as `tenant_of_call` gives. A body that cannot be read has the empty name."""
    names = split_fields(fields)
    try:
        if body.startswith(PREFIX):
            found = read_reference(body).fields
        else:
            found = {
                name: digest(raw) for name, raw in decode_fields(body).items() if name in names
            }
        digests = [
            found[name] if name in found else _digest_of_value(defaults.get(name)) for name in names
        ]
    except (ValueError, TypeError, RecursionError):
        return ""
    tenant = join_digests(digests) or ""
    # Another program may have written a blob reference with any text in it.
    return tenant if len(tenant) <= MAX_LABEL_BYTES and tenant.isprintable() else ""


def _digest_of_value(value: object) -> str | None:
    return digest(msgspec.Raw(msgspec.json.encode(to_key_value(value))))
