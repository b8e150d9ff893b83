"""Runs one phase of a benchmark and prints its figures: `python -m benchmarks.runner NAME PHASE`.

NAME is a module in `implementations/`. It defines `send_singly(numbers)`, `send_in_bulk(numbers)`
and `drain()`, which runs a worker whose handler calls `on_handled(n)`. If it has both a blocking
and an async way to send, it also defines `send_singly_async(numbers)`. The phase "time" calls the
function that the settings name. The peers run in an environment without Postroad, so this module
must not import it.
"""

import json
import operator
import os
import random
import re
import sys
import time
from collections import defaultdict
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
stage_ends = {}
"""The latest message's "claim_start" and "claim_end", if the implementation notes them."""
_stage_times = defaultdict(list)
_tally = SETTINGS.get("tally") and os.open(SETTINGS["tally"], os.O_WRONLY | os.O_APPEND)


def _time_the_drain(_):
    number = next(_handled)
    if number == 1:
        _seen["clocks"] = _read_clocks()
    elif number == COUNT // 10:
        _seen["early_mib"] = _peak_mib()
    elif number == COUNT:
        figures = _rate_and_costs("drain", COUNT, _seen.pop("clocks"))
        _report(**figures, mib=_peak_mib(), **_seen)


def _time_each_message(sent_at):
    if sent_at:
        now = time.monotonic_ns()
        _delays.append((now - sent_at) / 1e6)
        if stage_ends:
            began_at = sent_at
            for stage, ended_at in (stage_ends | {"handler_start": now}).items():
                _stage_times[stage].append((ended_at - began_at) / 1e6)
                began_at = ended_at
    else:
        _report()  # Message 0 only shows that the worker has started.
    if len(_delays) == COUNT:
        percentiles = quantiles(_delays[_WARM_UP:], n=100)
        stages = {stage: median(times[_WARM_UP:]) for stage, times in _stage_times.items()}
        _report(p50=percentiles[49], p99=percentiles[98], **stages)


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


def _read_clocks():
    """The time, this process's CPU time, and the cores' time idle or taken by the host."""
    _, _, _, _, idle, iowait, _, _, steal, *_ = Path("/proc/stat").read_text().split()
    unused = (int(idle) + int(iowait) + int(steal)) / os.sysconf("SC_CLK_TCK")
    return time.perf_counter(), time.process_time(), unused


def _rate_and_costs(kind, total, clocks_before):
    """Messages a second, and each one's CPU time in this process and in all others."""
    seconds, cpu, unused = map(operator.sub, _read_clocks(), clocks_before)
    other_cpu = seconds * os.cpu_count() - unused - cpu
    return {
        kind: total / seconds,
        f"{kind}_cpu": cpu / total,
        f"{kind}_other_cpu": other_cpu / total,
    }


def _time_sends(kind, send, total):
    clocks = _read_clocks()
    send(range(total))
    return _rate_and_costs(kind, total, clocks)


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
            rates = _time_sends("single", implementation.send_singly, _SINGLES)
            if send_async := getattr(implementation, "send_singly_async", None):
                rates |= _time_sends("async", send_async, _SINGLES)
            _report(**rates, **_time_sends("bulk", implementation.send_in_bulk, COUNT))
        case "fill":
            _report(**_time_sends("bulk", implementation.send_in_bulk, COUNT))
        case "time":
            function = getattr(implementation, SETTINGS["call"])
            _report(seconds=_median_seconds(function, SETTINGS["arguments"]))
        case "trickle":
            implementation.send_singly(_spaced_timestamps())
            _report()


if __name__ == "__main__":
    main(import_module(f"benchmarks.implementations.{sys.argv[1]}"), sys.argv[2])
