"""How many calls one worker process can run at once."""

from collections.abc import Collection

from postroad.core.handler import Handler

_DEFAULT_MAX_THREADS = 256


def default_max_threads(handlers: Collection[Handler]) -> int:
    """The thread limit if `--threads` is not given. It is at least any handler's concurrency."""
    return max([_DEFAULT_MAX_THREADS, *(handler.options.concurrency for handler in handlers)])


def max_calls(handlers: Collection[Handler], max_threads: int) -> int:
    """How many calls of these handlers can run at once, in a process and its children together."""
    total = sum(handler.options.concurrency for handler in handlers)
    on_threads = sum(
        handler.options.concurrency
        for handler in handlers
        if not handler.is_async and not handler.options.isolate
    )
    return total - on_threads + min(on_threads, max_threads)
