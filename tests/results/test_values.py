"""Return values, and the receipt as a value of its own."""

import copy
import dataclasses
import json
import pickle
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import msgspec
import pydantic
import pytest

from postroad import App, Receipt, Status, TaskFailed, event, results, wait_for
from tests.support.background import ended, working
from tests.support.inline import dead_letters
from tests.support.waiting import TIMEOUT

LARGE = "é" * 300_000


@dataclass
class Report:
    day: date
    total: Decimal


class Model(pydantic.BaseModel):
    n: int
    note: str = "none"


@event("scan.arrived")
@dataclass
class Scan:
    text: str


def returning(app, name, annotation, value, **options):
    def function():
        return value

    if annotation is not ...:
        function.__annotations__["return"] = annotation
    return app.task(name, **{"keep_result": True} | options)(function)


def test_a_value_arrives_as_its_annotation_says_also_in_a_workflow(app):
    cases = [
        (Report, Report(date(2026, 1, 2), Decimal("1.10"))),
        (list[Model], [Model(n=1)]),
        (dict[int, tuple[bytes, datetime]], {1: (b"\0\xff", datetime(2026, 1, 2, tzinfo=UTC))}),
        (str | date, date(2026, 1, 2)),
        (str, 'nul \0 and "quotes"'),
        (int, 0),
        (int | None, None),
        (None, None),
        (..., None),
        (..., {"plain": [1, 2.5]}),
    ]
    tasks = [returning(app, f"t{n}", *case) for n, case in enumerate(cases)]
    expected = repr([value for _, value in cases])

    @app.workflow
    def all_of_them() -> str:
        return repr(results([task.enqueue() for task in tasks]))

    with working(app):
        receipts = [task.enqueue() for task in tasks]
        assert repr(results(receipts, TIMEOUT)) == expected
        assert repr([each.status().result for each in receipts]) == expected
        assert all_of_them.enqueue().result(TIMEOUT) == expected


def test_a_value_that_cannot_be_kept_dead_letters_its_message_at_once(app):
    cases = [(int, "7"), (None, 1), (int, None), (float, float("nan")), (..., object())]
    cases += [(..., date.max), (str, "\udc80"), (str, "x" * 20 * 2**20)]
    tasks = [returning(app, f"t{n}", *case) for n, case in enumerate(cases)]
    with working(app):
        statuses = [ended(task.enqueue()) for task in tasks]
    assert {(each.state, each.attempt) for each in statuses} == {("dead", 1)}
    for n, status in enumerate(statuses):
        assert f"the result of shop.t{n}" in status.error.lower()
    assert "POSTROAD_BLOBS" in statuses[-1].error
    assert len(dead_letters(app)) == len(cases)


def test_a_return_annotation_that_json_cannot_hold_matters_only_where_the_value_is_kept(app):
    class Opaque: ...

    with pytest.raises(ValueError, match=r"the result of shop\.kept"):
        returning(app, "kept", Opaque, Opaque())
    step = returning(app, "step", Opaque, Opaque(), keep_result=False)

    @app.workflow
    def flow():
        step.enqueue().result()

    with working(app), pytest.raises(TaskFailed, match=r"the result of shop\.step"):
        flow.enqueue().result(TIMEOUT)


@pytest.mark.parametrize("has_blobs", [False, True])
def test_large_results_arguments_and_signals_go_to_blobs_if_there_are_any(tmp_path, has_blobs):
    blobs = tmp_path / "blobs"
    url = f"sqlite:///{tmp_path}/app.db"
    app = App("shop", broker=url, blobs=str(blobs) if has_blobs else None)

    @app.task(keep_result=True, once=True)
    async def tail(text: str) -> str:
        return text[1:]

    @app.workflow
    def flow(text: str) -> str:
        text = tail.enqueue(tail.enqueue(text).result()).result()
        return tail.enqueue(text[:1] + wait_for(Scan).text).result()

    with working(app):
        plain = tail.enqueue("a" + LARGE)
        assert plain.result(TIMEOUT) == plain.status().result == LARGE
        receipt = flow.enqueue("abc" + LARGE)
        receipt.signal(Scan(LARGE))
        assert receipt.result(TIMEOUT) == LARGE
    assert any(blobs.rglob("body")) == has_blobs
    if has_blobs:
        without = App("shop", broker=url)
        twin = without.task(keep_result=True)(tail.__wrapped__)
        with pytest.raises(ValueError, match="POSTROAD_BLOBS"):
            twin.receipt(plain.id).result()


def test_a_receipt_is_still_a_plain_dataclass_of_two_fields(app):
    task = returning(app, "one", int, 1)
    receipt = task.enqueue()
    fields = {"id": receipt.id, "tid": receipt.tid}
    assert dataclasses.asdict(receipt) == json.loads(msgspec.json.encode(receipt)) == fields
    assert pydantic.TypeAdapter(Receipt).dump_python(receipt) == fields
    assert repr(receipt) == f"Receipt(id={receipt.id!r}, tid={receipt.tid!r})"
    assert task.receipt(receipt.id) == Receipt(receipt.id, "")
    copies = [
        Receipt(**fields),
        pickle.loads(pickle.dumps(receipt)),
        copy.deepcopy(receipt),
        msgspec.convert(fields, Receipt[int]),
        pydantic.TypeAdapter(Receipt[int]).validate_python(fields),
    ]
    for each in copies:
        assert (each, hash(each)) == (receipt, hash(receipt))
        for method in (each.status, each.result, each.cancel):
            with pytest.raises(ValueError, match=r"task\.receipt\(id\)"):
                method()


def test_a_receipt_that_the_first_release_pickled_still_opens():
    stored = b"cpostroad.message\nReceipt\nq\x00)\x81q\x01]q\x02(X\x01\0\0\0aX\x01\0\0\0beb."
    assert pickle.loads(stored) == Receipt("a", "b")
    assert b"client" not in pickle.dumps(Receipt("a", "b"))  # That folder's name may change.


def test_a_status_and_a_failure_can_be_pickled():
    error = pickle.loads(pickle.dumps(TaskFailed(Status("dead", 1, error="no"), "It")))
    assert (error.status.state, str(error)) == ("dead", "It was dead-lettered: no")


def test_a_receipt_can_be_an_argument_and_a_result(app):
    one = returning(app, "one", int, 1)

    @app.task(keep_result=True)
    def look(bare: Receipt, typed: Receipt[int]) -> Receipt[int]:
        assert one.receipt(bare.id).status().state == "done"
        return typed

    @app.workflow
    def flow() -> bool:
        step = one.enqueue()
        step.result()
        return look.enqueue(step, step).result() == step

    with working(app):
        receipt = one.enqueue()
        receipt.result(TIMEOUT)
        assert look.enqueue(receipt, receipt).result(TIMEOUT) == receipt
        assert flow.enqueue().result(TIMEOUT)
