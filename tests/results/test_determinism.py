"""Deploying other code under a workflow that is suspended."""

from dataclasses import dataclass, field

import pytest

from postroad import App, event, sleep, wait_for
from tests.support.background import ended, status_when, suspended, working
from tests.support.waiting import TIMEOUT


@event("order.approved")
@dataclass
class Approved:
    by: str = "ann"


@dataclass
class Line:
    sku: str


@dataclass
class NewLine:
    sku: str
    tags: list[str] = field(default_factory=list)


def old_charge(cents: int, line: Line, extras: dict[str, int] | None = None) -> int:
    return cents


def original(charge, refund):
    charge.enqueue(5, Line("a"), {}).result()


@pytest.fixture
def deploy(tmp_path):
    def deploy(body, charge=old_charge):
        app = App("shop", broker=f"sqlite:///{tmp_path}/app.db")
        tasks = [app.task(name)(charge) for name in ("charge", "refund")]

        @app.workflow(attempts=None, min_backoff=0.1, max_backoff=0.1)
        def flow() -> str:
            return body(*tasks) or wait_for(Approved).by

        return app, flow

    return deploy


@pytest.fixture
def receipt(deploy):
    """The original workflow has made its step, and has a signal that no worker has seen."""
    reached = []
    app, flow = deploy(lambda *tasks: original(*tasks) or reached.append(True))
    with working(app):
        receipt = flow.enqueue()
        status_when(receipt, lambda _: reached)
        suspended(receipt)
    receipt.signal(Approved())
    return receipt


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (lambda charge, _: charge.enqueue(6, Line("a")).result(), ['"cents":6', '"cents":5']),
        (lambda charge, _: charge.enqueue(5, Line("b")).result(), ['"sku":"b"', '"sku":"a"']),
        (lambda charge, _: charge.enqueue(5, Line("a"), {"tip": 1}).result(), ['"tip":1', "{}"]),
        (lambda _, refund: refund.enqueue(5, Line("a")).result(), ["shop.refund", "shop.charge"]),
        (lambda charge, _: charge.enqueue(5, Line("a")) and sleep(1), ["sleep()", "result()"]),
        (lambda *_: "early", ["returned after 0 steps", "shop.charge"]),
    ],
    ids=["value", "nested value", "key of a dict", "name", "wait", "return"],
)
def test_a_mismatch_is_a_failed_attempt_which_a_rollback_heals(deploy, receipt, body, shown):
    with working(deploy(body)[0]):
        status = status_when(receipt, lambda status: status.error or status.finished_at)
    assert status.finished_at is None
    for text in (*shown, "move clocks, randomness and queries into a task"):
        assert text in status.error
    with working(deploy(original)[0]):
        assert receipt.result(TIMEOUT) == "ann"
    assert receipt.status().progress.total == 1


def added(cents: int, line: Line, currency: str = "EUR") -> int: ...
def added_inside(cents: int, line: NewLine) -> int: ...
def removed(cents: int) -> int: ...
def widened(line: Line, cents: float) -> int: ...


@pytest.mark.parametrize(
    ("charge", "arguments"),
    [
        (added, (5, Line("a"))),
        (added, (5, Line("a"), "USD")),
        (added_inside, (5, NewLine("a"))),
        (added_inside, (5, NewLine("a", ["new"]))),
        (removed, (5,)),
        (widened, (Line("a"), 5.0)),
    ],
)
def test_only_the_decoded_fields_that_both_sides_have_must_match(
    deploy, receipt, charge, arguments
):
    def body(charge, _):
        charge.enqueue(*arguments).result()

    with working(deploy(body, charge)[0]):
        status = status_when(receipt, lambda status: status.error or status.finished_at)
    assert (status.error, status.result) == (None, "ann")


def test_the_error_shows_where_long_arguments_differ(app):
    ends = iter(["first", "second"])

    @app.task
    def store(text: str): ...

    @app.workflow(attempts=1)
    def flow():
        store.enqueue("x" * 5_000 + next(ends) + "x" * 5_000).result()

    with working(app):
        error = ended(flow.enqueue()).error
    assert "xsecondx" in error
    assert "xfirstx" in error
    assert len(error) < 1_000
