"""Unset fields, aliases and union members are kept, in bodies that anybody can read."""

from pathlib import Path
from typing import Literal

import msgspec
import pydantic
import pytest

from postroad import current, event
from postroad.core.blob_refs import digest_of
from postroad.core.codec.models import UNSET_HEADER
from postroad.core.envelope import MAX_HEADER_BYTES
from postroad.core.errors import InvalidPayload
from tests.support.inline import work_until
from tests.support.payloads import ByPickup, Change, Page, Shipping, deliver, taking


@event("customer.changed", key="id")
class CustomerChanged(Change):
    pass


def test_unset_fields_arrive_unset(app):
    seen = []

    @app.task
    def update(change: Change):
        seen.append(change.model_dump(exclude_unset=True))

    app.on(CustomerChanged)(update._handler.function)
    update.enqueue(Change(name="A"))
    app.publish(CustomerChanged(name="A"))
    work_until(app, lambda: len(seen) == 2)
    assert seen == [{"name": "A"}] * 2


def test_the_member_of_an_ambiguous_union_reaches_the_handler(app):
    seen = []

    @app.task
    def read(source: str | Path):
        seen.append(source)

    read.enqueue("a")
    read.using(delay=0.01).enqueue(Path("a"))
    work_until(app, lambda: len(seen) == 2)
    assert set(seen) == {"a", Path("a")}


class Crop(pydantic.BaseModel):
    width: int


class Fit(pydantic.BaseModel):
    width: int


class SmartCrop(Crop):
    pass


def send_in_model(annotation, value, default=...):
    model = pydantic.create_model("Job", field=(annotation, default))
    return deliver(model, model(field=value)).field


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str | Path, Path("a")),
        (dict[str, list[str | Path]], {"a": ["b", Path("c")]}),
        (list[Crop | Fit], [Crop(width=1), Fit(width=1)]),
        (list[Crop | SmartCrop], [Crop(width=1), SmartCrop(width=1)]),
    ],
)
def test_an_ambiguous_union_inside_a_model_is_refused_with_the_reason(annotation, value):
    with pytest.raises(InvalidPayload, match=r"pydantic picks the member.*one type.*Literal field"):
        send_in_model(annotation, value)


def test_the_remedies_for_an_ambiguous_union_inside_a_model_work():
    class TaggedCrop(Crop):
        kind: Literal["crop"] = "crop"

    class TaggedFit(Fit):
        kind: Literal["fit"] = "fit"

    steps = [TaggedCrop(width=1), TaggedFit(width=1)]
    assert send_in_model(list[TaggedCrop | TaggedFit], steps) == steps
    assert send_in_model(Path, Path("a")) == Path("a")


def test_an_optional_field_is_not_blamed_for_being_a_union():
    with pytest.raises(InvalidPayload, match="Annotate it as SmartCrop"):
        send_in_model(Crop | None, SmartCrop(width=1))
    with pytest.raises(InvalidPayload, match="a serializer changes it"):
        send_in_model(int | None, 1, pydantic.Field(None, exclude=True))


def test_the_body_holds_unset_fields_for_readers_that_do_not_know_the_defaults():
    change = Change(name="A")
    body = taking(Change).encode({"value": change})
    assert body == b'{"value":%b}' % change.model_dump_json().encode()


def test_unset_fields_that_overflow_the_header_are_left_out_of_the_body():
    page = Page[Change](items=[Change(name="A") for _ in range(500)])
    arrived = deliver(Page[Change], page)
    assert arrived == page
    assert all(item.model_fields_set <= {"id", "name"} for item in arrived.items)
    headers = {}
    taking(Page[Change]).encode({"value": page}, headers=headers)
    assert len(headers[UNSET_HEADER]) <= MAX_HEADER_BYTES
    assert deliver(list[Shipping], [ByPickup()] * 500) == [ByPickup()] * 500


@pytest.mark.parametrize(
    "header", ["nonsense", '[[["gone"],["a"]]]', '[[["value","name"],["a"]]]', '[[[],["a"]]]']
)
def test_a_header_that_does_not_fit_the_payload_is_ignored(header):
    arrived = taking(Change).decode(b'{"value":{"name":"A"}}', {UNSET_HEADER: header})
    assert arrived["value"].model_fields_set == {"name"}


def test_a_field_with_a_default_keeps_its_serialization_alias():
    class Versioned(pydantic.BaseModel):
        version: int = pydantic.Field(1, serialization_alias="schemaVersion")

    body = taking(Versioned).encode({"value": Versioned()})
    assert msgspec.json.decode(body) == {"value": {"version": 1, "schemaVersion": 1}}


@pytest.mark.parametrize(
    ("options", "given", "in_body"),
    [
        ({"serialization_alias": "orderId"}, "order_id", "order_id"),
        ({"validation_alias": "orderId"}, "orderId", "orderId"),
        ({"alias": "orderId"}, "orderId", "orderId"),
    ],
)
def test_an_aliased_key_or_once_field_is_found_in_the_body(app, options, given, in_body):
    @event("order.paid", key="order_id")
    class OrderPaid(pydantic.BaseModel):
        order_id: int = pydantic.Field(**options)

    seen = []
    app.on(OrderPaid, once="order_id")(lambda _: seen.append(current()))
    for order_id in (7, 7, 8):
        app.publish(OrderPaid(**{given: order_id}))
    work_until(app, lambda: {message.key for message in seen} == {"7", "8"})
    assert sorted(msgspec.json.decode(m.body)[in_body] for m in seen) == [7, 8]
    assert digest_of(seen[0].body, OrderPaid.__postroad_event__.spec.key) == seen[0].key
