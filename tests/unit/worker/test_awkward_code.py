"""Users' exceptions, logging set-ups and hooks cannot strand a message or hide why it failed."""

import asyncio
import gc
import logging
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import reduce

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from postroad import Reject, Retry, current, use_tid
from postroad.core.errors import ConfigError, SendTimeout
from postroad.telemetry import logs
from tests.support.inline import dead_letters, stats_of, work_until


def refuse(*_):
    raise SystemExit("refused")


@dataclass(frozen=True)
class Frozen(Exception):
    code: int = 1


@dataclass(frozen=True, slots=True)
class FrozenWithSlots(Exception):
    code: int = 1


@dataclass(frozen=True)
class FrozenAttributeError(AttributeError):
    code: int = 1


class Falsy(Exception):
    def __len__(self):
        return 0


class Incomparable(Exception):
    __eq__ = refuse  # This makes it unhashable too.


class NoText(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NoNotes(Exception):
    @property
    def __notes__(self):
        raise ValueError


def cyclic():
    first, second = AttributeError("first"), AttributeError("second")
    first.__context__ = first.__cause__ = second
    second.__context__ = second.__cause__ = first
    return first


def nested(error, depth):
    return reduce(lambda inner, _: ExceptionGroup("nested", [inner]), range(depth), error)


ERRORS = {
    "Frozen": Frozen,
    "FrozenWithSlots": FrozenWithSlots,
    "FrozenAttributeError": FrozenAttributeError,
    "Falsy": Falsy,
    "Incomparable": Incomparable,
    "NoText": NoText,
    "NoAttributes": NoAttributes,
    "NoNotes": NoNotes,
    "AttributeError: first": cyclic,
    "ValueError: huge": lambda: ValueError("huge" * 20_000),
    r"ValueError: \x00\ud800": lambda: ValueError("\0\ud800"),
    "StopAsyncIteration": StopAsyncIteration,
    "GeneratorExit": GeneratorExit,
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "CancelledError": asyncio.CancelledError,
    "ExceptionGroup: nested (1 sub-exception): KeyError": lambda: nested(KeyError(), 1_100),
    "Reject": lambda: nested(Reject(), 3),
}


def sync_middleware(message):
    yield


async def async_middleware(message):
    yield


@pytest.fixture
def quiet():
    """pytest's own log handler would format every exception, and raise if it could not."""
    logger = logging.getLogger("postroad")
    logger.setLevel(logging.CRITICAL)
    yield
    logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize("around", ["nothing", "middleware", "tracing", "blocks"])
def test_a_dead_letter_names_the_handlers_own_exception(
    app, kind, declare, settle_all, quiet, monkeypatch, tmp_path, around
):
    errors, seen = dict(ERRORS), {}
    if kind == "sync":  # Python itself replaces this one when it leaves a coroutine.
        errors["StopIteration"] = StopIteration

    def watch(message):
        try:
            yield
        except BaseException as error:
            seen[message.id] = type(error)
            raise

    def work(name: str):
        if around != "blocks":
            raise errors[name]()
        db = sqlite3.connect(tmp_path / "app.db", timeout=30)
        with closing(db), app.transaction(db), app.batch(), use_tid("flow"):
            raise errors[name]()

    if around == "middleware":
        for middleware in (watch, async_middleware, sync_middleware, async_middleware):
            app.middleware(middleware)
    if around == "tracing":
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", TracerProvider(shutdown_on_exit=False))
    task = declare(work, attempts=1, concurrency=1)
    with app.batch():
        names = {task.enqueue(name).id: name for name in errors}
    settle_all()
    told = {names[letter.envelope.id]: letter.error for letter in dead_letters(app)}
    assert {name: told[name][: len(name)] for name in errors} == {name: name for name in errors}
    assert max(map(len, told.values())) < 2_100
    if around == "middleware":
        assert seen == {id: type(errors[name]()) for id, name in names.items()}


def test_a_bug_in_handling_a_frozen_exception_is_not_hidden(app, declare, settle_all):
    def work():
        try:
            raise Frozen
        except Frozen as error:
            return error.missing

    app.middleware(sync_middleware)
    declare(work, attempts=1).enqueue()
    settle_all()
    assert dead_letters(app)[0].error.startswith("AttributeError")


class RetryWithoutInit(Retry):
    def __init__(self):
        self._delay = "its own"


@dataclass(frozen=True)
class FrozenRetry(Retry):
    def __post_init__(self):
        super().__init__(0)


class RejectWithoutAttributes(Reject, NoAttributes):
    pass


def test_subclasses_of_retry_and_reject_keep_their_meaning(app, declare, settle_all):
    errors = [RetryWithoutInit, FrozenRetry, RejectWithoutAttributes]

    def work(n: int):
        raise errors[n]()

    task = declare(work, attempts=2, min_backoff=0)
    for n in range(len(errors)):
        task.enqueue(n)
    settle_all()
    assert {letter.error: letter.attempts for letter in dead_letters(app)} == {
        "RetryWithoutInit: the handler asked to try again later": 2,
        "FrozenRetry: the handler asked to try again in 0 s": 2,
        "RejectWithoutAttributes: rejected by its handler": 1,
    }


def test_reject_and_retry_work_from_inside_a_task_group(app, caplog):
    async def child(error):
        raise error

    @app.task(min_backoff=0)
    async def work(rejects: bool):
        async with asyncio.TaskGroup() as group:
            group.create_task(child(Reject("no stock") if rejects else Retry("10m")))

    work.enqueue(True)
    work.enqueue(False)
    work_until(app, lambda: dead_letters(app) and stats_of(app)["shop.work"].delayed)
    assert [(each.error, each.attempts) for each in dead_letters(app)] == [("Reject: no stock", 1)]
    assert "to be tried again in 600 s" in caplog.text


@pytest.fixture
def postroad_logger():
    logger, factory = logging.getLogger("postroad"), logging.getLogRecordFactory()
    handlers = logger.handlers.copy()
    logger.setLevel(logging.DEBUG)
    yield logger
    logger.setLevel(logging.NOTSET)
    logger.handlers, logger.filters = handlers, []
    logging.setLogRecordFactory(factory)


def test_a_record_factory_may_set_our_fields(app, declare, settle_all, postroad_logger, caplog):
    def factory(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.tid = "theirs"
        return record

    logging.setLogRecordFactory(factory)
    task = declare(lambda: 1 / 0, attempts=1, concurrency=2)
    for _ in range(3):
        task.enqueue()
    settle_all()
    assert len(dead_letters(app)) == caplog.text.count("Dead-lettered after 1 attempt") == 3


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("part", ["filter", "handler", "factory"])
def test_logging_that_raises_changes_no_outcome(
    app, declare, settle_all, postroad_logger, capsys, part, error
):
    def fail(*args, **kwargs):
        if part == "factory" and args[0] != "postroad":
            return logging.LogRecord(*args, **kwargs)
        raise error

    if part == "filter":
        postroad_logger.addFilter(fail)
    elif part == "handler":
        postroad_logger.addHandler(handler := logging.Handler())
        handler.emit = fail
    else:
        logging.setLogRecordFactory(fail)
    task = declare(lambda n: 1 / n, attempts=1, concurrency=1)
    task.enqueue(0)
    task.enqueue(1)
    settle_all()
    assert [letter.error for letter in dead_letters(app)] == ["ZeroDivisionError: division by zero"]
    assert "Dead-lettered after 1 attempt" in capsys.readouterr().err


def test_a_log_handler_that_sends_does_not_stop_the_worker(app, settle_all, postroad_logger):
    alerts, refusals = [], []
    alert = app.task("alert")(lambda text: alerts.append(text))

    class Alerting(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Consuming from"):
                with pytest.raises(SendTimeout, match="QueueHandler") as refusal:
                    alert.enqueue("started")
                refusals.append(refusal)

    postroad_logger.addHandler(Alerting())
    settle_all(lambda: alerts)
    assert (alerts, len(refusals)) == (["started"], 1)


@pytest.mark.parametrize("formatter", [logs._Formatter, logs._JsonFormatter])
def test_a_line_is_logged_even_if_its_traceback_cannot_be_formatted(formatter):
    record = logging.makeLogRecord({"msg": "Failed", "exc_info": (NoNotes, NoNotes("why"), None)})
    assert "NoNotes: why" in formatter().format(record)


def never(*message):
    yield from ()


async def async_never(*message):
    for _ in ():
        yield


def twice(*message):
    yield
    yield


async def async_twice(*message):
    yield
    yield


WRONG_HOOKS = [
    (never, "returned before its yield"),
    (async_never, "returned before its yield"),
    (twice, "yielded twice"),
    (async_twice, "yielded twice"),
]


@pytest.mark.parametrize(("hook", "fault"), WRONG_HOOKS)
def test_middleware_must_yield_once(app, declare, settle_all, hook, fault):
    app.middleware(hook)
    declare(lambda: None, attempts=1).enqueue()
    settle_all()
    assert f"The middleware {hook.__name__} {fault}" in dead_letters(app)[0].error


@pytest.mark.parametrize(("hook", "fault"), WRONG_HOOKS)
def test_a_lifespan_must_yield_once(app, hook, fault):
    app.lifespan(hook)
    app.task("work")(lambda: None)
    with pytest.raises(ConfigError, match=f"The lifespan {hook.__name__} {fault}"):
        work_until(app, lambda: True)


class CancellingTaskFactory:
    """Cancels the next task before its first step, as a handler that cancels all tasks can."""

    def __init__(self):
        self.is_used = False

    def __call__(self, loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if not self.is_used:
            self.is_used = task.cancel()
        return task


def test_a_task_that_is_cancelled_before_it_starts_costs_no_attempt(app, declare, settle_all):
    attempts, factory = [], CancellingTaskFactory()

    @app.lifespan
    async def install_factory():
        asyncio.get_running_loop().set_task_factory(factory)
        yield

    app.middleware(async_middleware)  # With this, a sync handler needs tasks too.
    declare(lambda: attempts.append(current().attempt)).enqueue()
    settle_all()
    assert (factory.is_used, attempts) == (True, [1])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_task_factory_that_raises_fails_the_attempt(app, declare, settle_all):
    def factory(loop, coroutine):  # It lacks the `context` parameter.
        return asyncio.Task(coroutine, loop=loop)

    @app.lifespan
    async def install_factory():
        asyncio.get_running_loop().set_task_factory(factory)
        yield

    app.middleware(async_middleware)
    declare(lambda: None, attempts=1).enqueue()
    settle_all()
    assert "unexpected keyword argument 'context'" in dead_letters(app)[0].error
    gc.collect()  # Otherwise the coroutines that the factory refused would warn in a later test.
