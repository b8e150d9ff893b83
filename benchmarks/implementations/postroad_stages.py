"""Postroad's worker, which notes when each message's claim starts and ends."""

import time

from benchmarks.implementations import postroad_app
from benchmarks.runner import URL, stage_ends
from postroad.backends.kafka.in_flight import InFlight
from postroad.worker.fetcher import Fetcher

app = postroad_app.app
_dispatch, _claim = Fetcher._dispatch, InFlight.claim


def dispatch(fetcher, deliveries, asked_at):
    if not URL.startswith("kafka"):
        stage_ends["claim_start"] = asked_at * 1e9
    stage_ends["claim_end"] = time.monotonic_ns()
    _dispatch(fetcher, deliveries, asked_at)


def claim(in_flight, *lanes):
    """Kafka's consumer claims in the background, before the worker's request."""
    if claims := _claim(in_flight, *lanes):
        stage_ends["claim_start"] = time.monotonic_ns()
    return claims


Fetcher._dispatch, InFlight.claim = dispatch, claim


def drain():
    postroad_app.drain(__name__)
