"""How the records of debounced keys are kept in the store."""

from postroad.client.records import Placement, RecordStore
from postroad.core.debounce import KeyState
from postroad.ports.records import Records

_KEEP = 86_400.0


def key_store(records: Records) -> RecordStore[KeyState]:
    return RecordStore(records, KeyState, _place)


def key_name(queue: str, key: str | None) -> str:
    return f"debounce {queue} {key or ''}"


def _place(before: KeyState | None, state: KeyState, now: float) -> Placement:
    until = max(state.due, state.claim.until if state.claim else 0, now)
    return Placement(state.queue.partition(".")[0], state.queue, keep=until - now + _KEEP)
