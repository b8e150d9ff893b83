"""The app that contract tests run. A message's `script` says what its handler does.

A script is a list of steps such as "sleep:0.5", "fail:2" or "wait:go"; `_steps` has them all.
A step that names a gate, as "wait:go" does, goes on once the test calls `site.open("go")`.

Every run is appended to a file, so a test can see what happened even in a killed process.
"""

import asyncio
import builtins
import ctypes
import json
import os
import resource
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path

import postroad  # The first release runs this module too, so it cannot import newer names.
from postroad import App, Breaker, Reject, Retry, current, event
from tests.support import ledger, short_waits


@event("thing.changed", key="key", topic="thing", partitions=4)
@dataclass
class Changed:
    n: int
    key: str | None = None
    script: list[str] = field(default_factory=list)


@event("thing.removed", key="key", topic="thing", partitions=4)
@dataclass
class Removed:
    n: int
    key: str | None = None
    script: list[str] = field(default_factory=list)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


ERRORS = {
    "cancelled": asyncio.CancelledError,
    "exit": SystemExit,
    "interrupt": KeyboardInterrupt,
    "unprintable": Unprintable,
    "garbled": lambda: ValueError("nul \0 and surrogate \udc80"),
}


LEAKED = []


class Scenario:
    """Has the task `shop.work` and, for each of `groups`, a subscription to both events.

    `tasks` names more tasks like `shop.work`, each with its own options and `kind`. `flow` gives
    the options of the workflow `shop.flow`. A task returns the id of its run.
    """

    def __init__(
        self,
        folder,
        url=None,
        kind="sync",
        groups=None,
        send_timeout=30,
        store=None,
        blobs=None,
        tasks=None,
        flow=None,
        headers=None,
        **options,
    ):
        self.folder = Path(folder)
        self.app = App("shop", broker=url, store=store, blobs=blobs, send_timeout=send_timeout)
        self._database = store or url
        if headers is not None:
            self.app.headers(lambda: headers)
        defaults = {"min_backoff": 0.05, "max_backoff": 0.2, "partitions": 4}
        handlers = {"sync": self._sync_handlers, "async": self._async_handlers}
        work, react = handlers[kind]()
        self.work = self.app.task("work", **self._from_json(defaults | options))(work)
        self.tasks = {}
        for name, given in (tasks or {}).items():
            own = defaults | given
            function, _ = handlers[own.pop("kind", kind)]()
            self.tasks[name] = self.app.task(name, **self._from_json(own))(function)
        self.flow = None
        if flow is not None:
            self.flow = self.app.workflow("flow", min_backoff=0.05, **flow)(self._flow)
        for group, given in (groups or {}).items():
            own = defaults | given
            if own.get("start", "now") not in ("now", "earliest"):
                own["start"] = datetime.fromisoformat(own["start"])
            function = self._batch_handler(kind) if "batch_size" in own else react
            self.app.on(Changed, Removed, group=group, **self._from_json(own))(function)

    def _from_json(self, options):
        """Build the values of the options that JSON cannot carry."""
        if "breaker" in options:
            options["breaker"] = Breaker(*options["breaker"])
        if options.pop("recover", False):
            options["recover"] = lambda message, error: self._write("recover", error=repr(error))
        if "retry_on" in options:
            options["retry_on"] = tuple(getattr(builtins, name) for name in options["retry_on"])
        return options

    def _sync_handlers(self):
        def work(n: int = 0, key: str | None = None, script: tuple[str, ...] = (), pad: str = ""):
            with self._recorded(n) as run:
                for pause in self._steps(n, script):
                    if current().cancelled:
                        raise InterruptedError("cancelled")
                    time.sleep(pause)
            return run

        return work, lambda thing: work(thing.n, script=thing.script)

    def _async_handlers(self):
        async def work(
            n: int = 0, key: str | None = None, script: tuple[str, ...] = (), pad: str = ""
        ):
            with self._recorded(n) as run:
                for pause in self._steps(n, script):
                    await asyncio.sleep(pause)
            return run

        async def react(thing):
            await work(thing.n, script=thing.script)

        return work, react

    def _batch_handler(self, kind):
        """A handler of batches. It runs each event's script, and a run's `n` lists them all."""

        def pauses(things):
            for thing in things:
                yield from self._steps(thing.n, thing.script)

        def react(things):
            with self._recorded([thing.n for thing in things]):
                for pause in pauses(things):
                    if current().cancelled:
                        raise InterruptedError("cancelled")
                    time.sleep(pause)

        async def react_async(things):
            with self._recorded([thing.n for thing in things]):
                for pause in pauses(things):
                    await asyncio.sleep(pause)

        return react if kind == "sync" else react_async

    def _flow(self, n: int, script: tuple[str, ...]) -> list:
        """Returns what its waits gave. Its steps get the numbers from `n` on.

        After a failure or a cancellation it compensates, with a step whose number is `-n`.
        """
        # The upgrade tests run this module on the first release, which lacks these names.
        from postroad import TaskFailed, results, sleep, wait_for

        numbers, seen = count(n), []
        self._write("flow", n=n)
        try:
            for verb, _, argument in (step.partition(":") for step in script):
                match verb, argument.split():
                    case "step", own_script:
                        seen.append(self.work.enqueue(next(numbers), script=own_script).result())
                    case "fan", [width, *own_script]:
                        seen += results(
                            self.work.enqueue(next(numbers), script=own_script)
                            for _ in range(int(width))
                        )
                    case "nest", own_script:
                        seen += self.flow.enqueue(n + 50, own_script).result()
                    case "sleep", [seconds]:
                        sleep(float(seconds))
                    case "signal", []:
                        seen.append(wait_for(Changed).n)
                    case "publish", []:
                        self.app.publish(Changed(n, "k"))
                    case _:
                        raise Reject(f"{verb}:{argument} is no step of a workflow's script")
        except TaskFailed:
            seen.append(self.work.enqueue(-n).result())
        return seen

    def _steps(self, n, script):
        """Run the script. Yields the seconds to sleep wherever the handler can be cancelled."""
        for verb, _, argument in (step.partition(":") for step in script):
            gate = self.folder / f"gate-{argument}"
            match verb:
                case "sleep":
                    yield float(argument)
                case "wait":
                    while not gate.exists():
                        yield 0.02
                case "hang" | "hang_first":  # These ignore cancellation, and block an async loop.
                    while not (gate.exists() or (verb == "hang_first" and current().redelivered)):
                        time.sleep(0.02)
                case "wait_again" if current().redelivered:
                    while not gate.exists():
                        yield 0.02
                case "progress":
                    current().progress(int(argument), 10, "working")
                case "block":
                    time.sleep(float(argument))
                case "hold_gil":
                    ctypes.PyDLL(None).usleep(int(float(argument) * 1e6))
                case "allocate":  # Its argument is in MiB, and the memory is never freed.
                    LEAKED.append(b"x" * int(argument) * 2**20)
                case "program":  # It is left running. "program:detached" gets its own session.
                    program = subprocess.Popen(["sleep", "600"], start_new_session=bool(argument))
                    self._write("program", program=program.pid)
                case "run_program":  # The first time, this waits for a program that never ends.
                    if not current().redelivered:
                        program = subprocess.Popen(["sleep", "600"])
                        self._write("program", program=program.pid)
                        if program.wait():
                            self._write("program failed")
                            yield 0.5  # A real program takes a moment to exit after a signal.
                            raise ChildProcessError(program.returncode)
                case "check_programs":  # Fails if any that an earlier call started still runs.
                    self._check_programs()
                case "kill_group":  # As when a container runs out of memory.
                    os.killpg(0, signal.SIGKILL)
                case "spin":
                    end = time.monotonic() + float(argument)
                    while time.monotonic() < end:
                        pass
                case "fail" if current().attempt <= int(argument):
                    raise ValueError(f"attempt {current().attempt} of {n} fails")
                case "fail_until" if not gate.exists():
                    raise ValueError(f"{n} fails for now")
                case "done_after" if current().attempt > int(argument):
                    return
                case "retry" if current().attempt == 1:
                    raise Retry(float(argument))
                case "snooze" if not any(run["id"] == current().id for run in self._read("end")):
                    raise postroad.Snooze(float(argument))
                case "snooze_until" if not gate.exists():
                    raise postroad.Snooze(0.05)
                case "reject":
                    raise Reject(argument)
                case "raise":
                    raise ERRORS[argument]()
                case "die":
                    os._exit(int(argument))
                case "oom":  # What the kernel does to a process that exhausts memory.
                    os.kill(os.getpid(), signal.SIGKILL)
                case "segfault":
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    ctypes.string_at(0)
                case "publish":
                    self.app.publish(Changed(n + 1, script=argument.split()))
                case "transaction":  # Its argument is a script to run before the commit.
                    with ledger.connect(self._database) as db, self.app.transaction(db):
                        ledger.add(db, n)
                        self.app.publish(Changed(-n))
                        yield from self._steps(n, argument.split())
                case "die_first" if not current().redelivered:
                    os._exit(1)
                case "enqueue":
                    self.work.enqueue(n + 1)

    def _check_programs(self):
        import psutil

        for record in self._read("program"):
            for pid in (record["pid"], record["program"]):
                with suppress(psutil.NoSuchProcess):
                    assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    def _read(self, what):
        lines = (self.folder / "runs.jsonl").read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record["what"] == what]

    @contextmanager
    def _recorded(self, n):
        run = os.urandom(8).hex()
        self._write("start", run=run, n=n)
        try:
            yield run
        except BaseException as error:
            self._write("end", run=run, error=type(error).__name__)
            raise
        self._write("end", run=run, error=None)

    def _write(self, what, **fields):
        message = current()
        for name in ("id", "name", "queue", "key", "tid", "parent_id", "attempt", "redelivered"):
            fields[name] = getattr(message, name)
        if headers := getattr(message, "headers", None):  # The first release has none.
            fields["headers"] = headers
        line = json.dumps({"what": what, "at": time.time(), "pid": os.getpid(), **fields})
        with (self.folder / "runs.jsonl").open("ab", buffering=0) as runs:
            runs.write(line.encode() + b"\n")


if "SCENARIO" in os.environ:
    _config = json.loads(os.environ["SCENARIO"])
    short_waits.shorten(*_config.pop("shorten", ()))
    if _config.pop("waits_for_history", False):
        from postroad.telemetry import history

        history._FLUSH_TIMEOUT *= 10  # An exit does not wait for a slow store otherwise.
    _may_crash = _config.pop("may_crash", False)
    scenario = Scenario(**_config)
    app = scenario.app
    if _may_crash:
        from tests.support import crash_points

        crash_points.install(app, scenario.folder)
