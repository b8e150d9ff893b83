"""Getting an app to send from the caller's own thread, which it does only after a few sends."""

from tests.support.waiting import until

WARM_UP = -1
"""The `n` of messages that are sent only to get direct sends started."""


def is_direct(app, send):
    """Call `send`, and return whether its message skipped the send buffer."""
    buffer = app._registry.producer().buffer
    until(lambda: not buffer._is_flushing)
    before = buffer._last
    send()
    return buffer._last is before


def warm_up(site, send=None):
    """Send until a send is direct. Return how many messages that took."""
    send, sent = send or (lambda: site.work.enqueue(WARM_UP)), []
    until(lambda: is_direct(site.app, lambda: sent.append(send())))
    return len(sent)


def done(site):
    """The messages that were handled, without those of the warm-up."""
    return [n for n in site.done() if n != WARM_UP]
