"""Ordinary Python that must behave in a handler as it does in a script.

As a script, this runs each case in a fork of its own. As an app, it has one task for each way to
run a handler. Both append each case's result to the file `<way>.jsonl` in the folder `$CORPUS`.
"""

import asyncio
import atexit
import contextvars
import decimal
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from postroad import App

app = App("corpus")
VAT = decimal.Decimal("0.19")
VARIABLE = contextvars.ContextVar("variable", default="unset")
CASES = {}
"""Each case's function, and the ways of running a handler in which it applies."""


def case(function=None, *, ways=("threads", "loop", "isolated")):
    if function is None:
        return partial(case, ways=ways)
    CASES[function.__name__] = function, ways
    return function


outside_a_loop = case(ways=("threads", "isolated"))


def use_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(abs, [-1, -2])


@case
def many_forked_pools():
    return [use_pool("fork") for _ in range(15)]


@case
def spawned_pool():
    return use_pool("spawn")


@case
def forkserver_pool():
    return use_pool("forkserver")


@case
def process_pool_executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(abs, [-1, -2]))


@case
def terminated_process():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    process.start()
    process.terminate()
    process.join()
    return process.exitcode


@case
def process_that_returns():
    process = multiprocessing.get_context("fork").Process(target=abs, args=[1])
    process.start()
    process.join()
    return process.exitcode


@case
def shell_with_pipes():
    done = subprocess.run("yes | head -n 2; cat; exit 3", shell=True, capture_output=True)
    return done.returncode, done.stdout, done.stderr, os.system("exit 4")


@case
def signalled_programs():
    codes = []
    for number in signal.SIGINT, signal.SIGTERM:
        for before_exec in None, os.getpid:
            with subprocess.Popen(["sleep", "600"], preexec_fn=before_exec) as program:
                program.send_signal(number)
            codes.append(program.returncode)
    return codes


@app.task("from_fork")
def from_fork():
    record("forks", "sent", True)


@case
def send_from_a_fork():
    from_fork.enqueue()
    if not (pid := os.fork()):
        try:
            from_fork.enqueue()
            os._exit(7)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@case
def threads():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(abs, [-1, -2]))


async def run_program():
    program = await asyncio.create_subprocess_shell("echo hi", stdout=subprocess.PIPE)
    return await program.communicate(), program.returncode


@outside_a_loop
def default_event_loop():
    return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "slept"))


@outside_a_loop
def asyncio_run():
    return asyncio.run(run_program())


@outside_a_loop
def closed_default_event_loop():
    loop = asyncio.get_event_loop()
    try:
        return loop.run_until_complete(asyncio.sleep(0, "slept"))
    finally:
        loop.close()


@case
def decimal_precision():
    total = decimal.Decimal("1234.56") * (1 + VAT)
    decimal.getcontext().prec = 2
    return total


@case
def context_variable():
    found = VARIABLE.get()
    VARIABLE.set("set")
    return found


@case
def django_language_and_zone():
    import django
    from django.conf import settings
    from django.utils import timezone, translation

    if not settings.configured:
        settings.configure()
        django.setup()
    found = translation.get_language(), timezone.get_current_timezone_name()
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    return found, translation.gettext("Monday")


@case
def standard_streams():
    print("printed by the corpus")
    sys.stdout.buffer.write(b"\xff\n")
    with suppress(EOFError):
        return input()
    return sys.stdin.read(), sys.stdout.encoding, sys.stdin.isatty()


@case(ways=["isolated"])
def alarm():
    def ring(*_):
        raise TimeoutError("rang")

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(600)


@case
def temporary_files():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a").write_text("é")
        return Path(folder, "a").read_bytes(), Path(folder).parent, Path.cwd()


@case
def endless_recursion():
    with suppress(RecursionError):
        json.loads("[" * 1_000_000)
    try:
        (again := lambda: again())()
    except RecursionError:
        return "caught"


@case
def no_exception_is_being_handled():
    return sys.exception()


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)
        self.lock = threading.Lock()


ERRORS = {
    "Frozen": partial(Frozen, 1),
    "Unprintable": Unprintable,
    "NeedsTwoArguments": partial(NeedsTwoArguments, 1, 2),
    "ExceptionGroup": lambda: ExceptionGroup("two", [ValueError(), KeyError()]),
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "StopIteration": StopIteration,
    "CancelledError": asyncio.CancelledError,
}


def record(way, name, result):
    with Path(os.environ["CORPUS"], f"{way}.jsonl").open("a") as results:
        results.write(json.dumps([name, repr(result)]) + "\n")


def run_case(way, name):
    if name in ERRORS:
        raise ERRORS[name]()
    if name == "atexit":
        atexit.register(record, "exits", way, True)
        return
    try:
        record(way, name, CASES[name][0]())
    except Exception as error:
        record(way, name, type(error))


def task(way, **options):
    def recover(message, error):
        record("errors", way, type(error).__name__)

    return app.task(way, concurrency=1, attempts=1, recover=recover, **options)


@task("threads")
def on_threads(name: str):
    run_case("threads", name)


@task("loop")
async def on_loop(name: str):
    assert await run_program() == ((b"hi\n", None), 0)
    run_case("loop", name)


@task("isolated", isolate=True)
def isolated(name: str):
    run_case("isolated", name)


if __name__ == "__main__":
    for name in CASES:
        if not (pid := os.fork()):
            run_case("script", name)
            sys.exit()
        os.waitpid(pid, 0)
