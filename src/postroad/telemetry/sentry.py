"""Reporting dead letters to Sentry, if the user's program has set its SDK up."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from postroad.core.outcomes import Dead

_FLUSH_TIMEOUT = 2.0


@contextmanager
def reporting(dead: Dead, error: BaseException | None) -> Iterator[bool]:
    """Send one event for a dead letter, and none for what is logged inside the block.

    The SDK can make events of logged errors too, and before version 3 it does so by default. The
    block's value says whether the event was given to the SDK.
    """
    with ExitStack() as stack:
        is_reported = False
        # The user's `before_send` runs here, and must not decide what happens to the message.
        with suppress(Exception, SystemExit):
            if sdk := _sdk():
                scope = stack.enter_context(sdk.new_scope())
                _capture(sdk, scope, dead, error)
                scope.add_event_processor(lambda event, hint: None)
                is_reported = True
        yield is_reported


def report(dead: Dead, error: BaseException | None) -> None:
    """Send the event for a dead letter. Without `error`, it is made from the letter's text."""
    with reporting(dead, error):
        pass


def flush() -> None:
    """Wait a little for unsent events, in a process that may end without running `atexit`."""
    with suppress(Exception):
        if sdk := _sdk():
            sdk.flush(_FLUSH_TIMEOUT)


def _sdk() -> Any:
    """The SDK, if it is in use and has version 2 or later. Asking does not import it."""
    sdk: Any = sys.modules.get("sentry_sdk")
    return sdk if hasattr(sdk, "is_initialized") and sdk.is_initialized() else None


def _capture(sdk: Any, scope: Any, dead: Dead, error: BaseException | None) -> None:
    envelope = dead.delivery.envelope
    tags = {"queue": dead.delivery.queue, "tid": envelope.tid, "message_id": envelope.id}
    for name, value in tags.items():
        scope.set_tag(name, value)
    scope.set_context("postroad", tags | {"attempts": dead.attempts})
    if error is None:
        sdk.capture_event(_event_from_text(dead))
    else:
        sdk.capture_exception(error)


def _event_from_text(dead: Dead) -> Mapping[str, object]:
    kind, separator, text = dead.error.partition(": ")
    if " " in kind:  # It is a sentence of ours, and not the name of a class.
        kind, text = "DeadLetter", kind + separator + text
    return {
        "level": "error",
        "exception": {"values": [{"type": kind, "value": text}]},
        "extra": {"traceback": dead.traceback},
    }
