"""Tasks and events between services. The names below are the whole public API."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postroad.app import App
    from postroad.client.receipt import Receipt, aresults, results
    from postroad.client.results.workflow_run import sleep, wait_for
    from postroad.core.breaker import Breaker
    from postroad.core.errors import QueueFull, Reject
    from postroad.core.events import event
    from postroad.core.message import Message, current, use_tid
    from postroad.core.results.status import Status, TaskFailed
    from postroad.core.retry import Retry, Snooze
    from postroad.task import Task
else:
    # Names load at first use, so that a module which only declares events does not import asyncio.
    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'postroad' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"postroad.{_MODULE_OF[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *_MODULE_OF})


_MODULE_OF = {
    "App": "app",
    "Breaker": "core.breaker",
    "Message": "core.message",
    "QueueFull": "core.errors",
    "Receipt": "client.receipt",
    "Reject": "core.errors",
    "Retry": "core.retry",
    "Snooze": "core.retry",
    "Status": "core.results.status",
    "Task": "task",
    "TaskFailed": "core.results.status",
    "aresults": "client.receipt",
    "current": "core.message",
    "event": "core.events",
    "results": "client.receipt",
    "sleep": "client.results.workflow_run",
    "use_tid": "core.message",
    "wait_for": "client.results.workflow_run",
}

# Pickles and imports may name a class by the module in which the first release defined it.
for _old in ("breaker", "contract", "errors", "message", "policy"):
    sys.modules[f"postroad.{_old}"] = sys.modules[__name__]

__all__ = [
    "App",
    "Breaker",
    "Message",
    "QueueFull",
    "Receipt",
    "Reject",
    "Retry",
    "Snooze",
    "Status",
    "Task",
    "TaskFailed",
    "aresults",
    "current",
    "event",
    "results",
    "sleep",
    "use_tid",
    "wait_for",
]
