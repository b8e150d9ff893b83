"""Deciding how many messages of a queue a worker holds."""

from postroad.core.options import Options

MAX_PREFETCH = 2_000
_PREFETCH_SECONDS = 0.1
RATE_HORIZON = 0.2
"""How many seconds ahead a worker reserves starts under a rate limit, and holds messages."""


def prefetch_depth(options: Options, handler_time: float | None) -> int:
    """The messages that can run at once, plus those that the handler will finish in 0.1 s."""
    if options.prefetch is not None:
        return options.prefetch
    if handler_time is None:
        return options.concurrency
    ahead = options.concurrency * _PREFETCH_SECONDS / max(handler_time, 1e-6)
    return max(options.concurrency, min(options.concurrency + int(ahead), MAX_PREFETCH))
