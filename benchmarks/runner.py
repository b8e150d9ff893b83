"""Runs one phase of a benchmark and prints its figures: `python -m benchmarks.runner NAME PHASE`.

NAME is a module in `implementations/`. It defines `send_singly(numbers)`, `send_in_bulk(numbers)`
and `drain()`, which runs a worker whose handler calls `on_handled(n)`. If it has both a blocking
and an async way to send, it also defines `send_singly_async(numbers)`. The phase "time" calls the
function that the settings name. The peers run in an environment without Postroad, so this module
must not import it.
"""

import json
import os
import random
import re
import sys
import time
from importlib import import_module
from itertools import count
from pathlib import Path
from statistics import median, quantiles

SETTINGS = json.loads(os.environ["BENCH"])
URL, COUNT = SETTINGS["url"], SETTINGS["count"]
PAD = "x" * SETTINGS.get("bytes", 180)
"""Makes a payload of about 200 bytes, unless told otherwise."""

_WARM_UP, _SINGLES = 20, 1_000
_SETTLE_TIME = 0.2
"""Seconds for what the warm-up has started in the background, such as opening a connection."""
_handled = count(1)
_seen = {}
_delays = []
_tally = SETTINGS.get("tally") and os.open(SETTINGS["tally"], os.O_WRONLY | os.O_APPEND)


def _time_the_drain(_):
    number = next(_handled)
    if number == 1:
        _seen["first_at"], _seen["first_cpu"] = time.perf_counter(), time.process_time()
    elif number == COUNT // 10:
        _seen["early_mib"] = _peak_mib()
    elif number == COUNT:
        seconds = time.perf_counter() - _seen.pop("first_at")
        cpu = (time.process_time() - _seen.pop("first_cpu")) / COUNT
        _report(drain=COUNT / seconds, cpu=cpu, mib=_peak_mib(), **_seen)


def _time_each_message(sent_at):
    if sent_at:
        _delays.append((time.monotonic_ns() - sent_at) / 1e6)
    else:
        _report()  # Message 0 only shows that the worker has started.
    if len(_delays) == COUNT:
        percentiles = quantiles(_delays[_WARM_UP:], n=100)
        _report(p50=percentiles[49], p99=percentiles[98])


def _add_to_tally(_):
    """For handlers in several processes: each call adds a byte to a file that the harness reads."""
    for _ in range(SETTINGS.get("spin", 0)):
        pass
    os.write(_tally, b".")


def _announce(_):
    _report(at=time.monotonic())


_ON_HANDLED = {"drain": _time_the_drain, "latency": _time_each_message, "announce": _announce}
on_handled = _add_to_tally if _tally else _ON_HANDLED[SETTINGS.get("on_handled", "drain")]


def _peak_mib():
    # Not getrusage, whose peak includes the process that this one was forked from.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _report(**figures):
    os.write(1, f"RESULT {json.dumps(figures)}\n".encode())


def _rate(send, total):
    started = time.perf_counter()
    send(range(total))
    return total / (time.perf_counter() - started)


def _median_seconds(function, arguments):
    function(*(min(each, _WARM_UP) for each in arguments))  # This also waits for the worker.
    seconds = []
    for _ in range(SETTINGS["repeats"]):
        time.sleep(random.uniform(0.01, 0.03))
        started = time.perf_counter()
        function(*arguments)
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def _spaced_timestamps():
    for _ in range(COUNT):
        time.sleep(random.uniform(0.01, 0.03))
        yield time.monotonic_ns()


def main(implementation, phase):
    match phase:
        case "drain":
            implementation.drain()
        case "send":
            implementation.send_singly(range(_WARM_UP))  # The first send declares the queue.
            time.sleep(_SETTLE_TIME)
            rates = {"single": _rate(implementation.send_singly, _SINGLES)}
            if send_async := getattr(implementation, "send_singly_async", None):
                rates["async"] = _rate(send_async, _SINGLES)
            _report(**rates, bulk=_rate(implementation.send_in_bulk, COUNT))
        case "fill":
            _report(bulk=_rate(implementation.send_in_bulk, COUNT))
        case "time":
            function = getattr(implementation, SETTINGS["call"])
            _report(seconds=_median_seconds(function, SETTINGS["arguments"]))
        case "trickle":
            implementation.send_singly(_spaced_timestamps())
            _report()


if __name__ == "__main__":
    main(import_module(f"benchmarks.implementations.{sys.argv[1]}"), sys.argv[2])
