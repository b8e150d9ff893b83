"""Tasks and events between services. The names below are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postroad.app import App
    from postroad.core.breaker import Breaker
    from postroad.core.errors import QueueFull, Reject
    from postroad.core.events import event
    from postroad.core.message import Message, Receipt, current, use_tid
    from postroad.core.retry import Retry
    from postroad.task import Task
else:
    # Loaded at first use, so that a module which only declares events does not pay for asyncio.
    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'postroad' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"postroad.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *_HOMES})


_HOMES = {
    "App": "app",
    "Breaker": "core.breaker",
    "Message": "core.message",
    "QueueFull": "core.errors",
    "Receipt": "core.message",
    "Reject": "core.errors",
    "Retry": "core.retry",
    "Task": "task",
    "current": "core.message",
    "event": "core.events",
    "use_tid": "core.message",
}

__all__ = [
    "App",
    "Breaker",
    "Message",
    "QueueFull",
    "Receipt",
    "Reject",
    "Retry",
    "Task",
    "current",
    "event",
    "use_tid",
]
