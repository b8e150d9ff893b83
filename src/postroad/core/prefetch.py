"""Deciding how many messages of a queue a worker holds."""

from postroad.core.options import Options

MAX_PREFETCH = 2_000
_MAX_BATCH_PREFETCH = 60_000
"""RabbitMQ takes no prefetch over 65,535."""
_PREFETCH_SECONDS = 0.1
RATE_HORIZON = 0.2
"""Under a rate limit, a worker fetches messages and reserves their start times only this many
seconds ahead."""


def prefetch_depth(options: Options, handler_time: float | None) -> int:
    """How many messages to hold: those that can run at once, plus 0.1 s worth of work.

    `handler_time` is the average duration of a call, or None before the first has ended.
    """
    if options.prefetch is not None:
        return options.prefetch
    if options.batch_size is not None:  # One more batch is gathered while the others run.
        return min(options.batch_size * (options.concurrency + 1), _MAX_BATCH_PREFETCH)
    if handler_time is None:
        return options.concurrency
    ahead = options.concurrency * _PREFETCH_SECONDS / max(handler_time, 1e-6)
    return max(options.concurrency, min(options.concurrency + int(ahead), MAX_PREFETCH))
