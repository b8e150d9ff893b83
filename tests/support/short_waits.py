"""Shortens the worker's fixed waits, for tests that would otherwise sit them out.

A test asks for each by name. They are not short everywhere, because on a loaded machine a short
timeout can cut off work that other tests expect to finish.
"""

from importlib import import_module

_SHORT_WAITS = {
    # How long the others wait to take over from a killed outbox relay or cron scheduler.
    "LEADER_LEASE": ("postroad.worker.maintenance.task", 2.0),
    # How long a stopping worker tries to settle messages that the broker refuses.
    "SETTLE_TIMEOUT": ("postroad.worker.worker", 1.0),
    # How long a worker leaves it to the process that changed a record to wake its workflow.
    "FOLLOW_UP_TIMEOUT": ("postroad.core.results.lifecycle", 1.0),
}


def shorten(*names):
    """Call this in the worker's process, before the worker starts."""
    for name in names:
        module_name, seconds = _SHORT_WAITS[name]
        module = import_module(module_name)
        assert getattr(module, name) > seconds  # It also fails if the constant has moved.
        setattr(module, name, seconds)
