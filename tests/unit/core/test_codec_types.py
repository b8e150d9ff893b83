"""What matches its annotation arrives equal and of that type. The rest is refused."""

import os
import socket
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Network
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Annotated, Any, AnyStr, Literal, LiteralString
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from django.utils.functional import lazystr
from django.utils.safestring import SafeString
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator
from typing_extensions import TypeAliasType

from postroad.admin.asyncapi import describe
from postroad.core.codec import to_json_value
from postroad.core.envelope import MAX_DEPTH, check_body, to_key
from postroad.core.errors import ConfigError, InvalidMessage, InvalidPayload
from tests.support import payloads as p
from tests.support.payloads import Pickup, Post, deliver, taking

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
URL = pydantic.HttpUrl("https://example.com/a")
Tree = TypeAliasType("Tree", "Post | Pickup | list[Tree]")


class Moment(datetime):
    pass


@dataclass(frozen=True)
class Registered(Post):
    pass


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@dataclass
class Connected:
    connection: socket.socket


@attrs.define
class Private:
    _token: str


class Doubled(pydantic.BaseModel):
    n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


class Cached(pydantic.BaseModel):
    _hits: int = 0


class Loose(pydantic.BaseModel):
    n: int = None


def cached(hits):
    model = Cached()
    model._hits = hits
    return model


def names(value):
    return type(value).__name__


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Path, Path("/srv/a b.txt")),
        (PurePosixPath | None, PurePosixPath("a")),
        (os.PathLike[str], Path("a")),
        (dict[Path, int], {Path("a"): 1}),
        (IPv4Interface, IPv4Interface("192.0.2.1/24")),
        (IPv6Network, IPv6Network("2001:db8::/32")),
        (IPv4Address | IPv6Address, IPv6Address("2001:db8::1")),
        (Fraction, Fraction(1, 3)),
        (complex, 1 + 2j),
        (ZoneInfo, ZoneInfo("Europe/Berlin")),
        (p.Sku, p.Sku("a")),
        (p.Cents, p.Cents(1)),
        (Moment, Moment(2026, 3, 1, 12, tzinfo=UTC)),
        (p.Size, p.Size.SMALL),
        (list[p.Size], [p.Size.UNKNOWN]),
        (Literal[p.Colour.RED], p.Colour.RED),
        (LiteralString, "a"),
        (AnyStr, b"a"),
        (pydantic.JsonValue, {"a": [1, 1.5, None, True]}),
        (Tree, [Pickup(1), [[Post("a")]]]),
        (p.UserId, p.UserId(1)),
        (object, {"a": [1]}),
        (Iterable[int], [1]),
        (deque[date], deque([date.min])),
        (OrderedDict[str, date], OrderedDict(a=date.min)),
        (defaultdict[str, list[date]], defaultdict(list, a=[date.min])),
        (Counter[int], Counter([1, 1])),
        (Post | Pickup, Post("a")),
        (Post | Pickup | None, Pickup(1)),
        (Post | Pickup | None, None),
        (Post | p.Express, p.Express("a")),
        (p.Express | Post, Post("a")),
        (dict[str, int] | Pickup, Pickup(1)),
        (UUID | str, UUID(int=7)),
        (str | UUID, UUID(int=7)),
        (UUID | str, "a" * 32),
        (date | datetime, NOON),
        (str | Path, "a"),
        (str | Path, Path("value")),
        (UUID | str, str(UUID(int=7))),
        (str | bytes, "test"),
        (str | bytes, b"test"),
        (list[Cat | Dog], [Dog("a"), Cat("b"), Dog("c")]),
        (Path | str, Path("a")),
        (list[int] | list[str], ["a"]),
        (TypeAliasType("Delivery", Post | Pickup) | int, Pickup(1)),
        (Sequence[Post | Pickup], [Pickup(1), Post("a")]),
        (tuple[Post | Pickup, ...], (Pickup(1),)),
        (frozenset[Post | Pickup], frozenset([Pickup(1), Post("a")])),
        (deque[Post | Pickup], deque([Pickup(1)])),
        (dict[UUID | str, int], {UUID(int=7): 1, "a": 2}),
        (p.Order, p.Order(Pickup(1))),
        (p.Box[Post | Pickup], p.Box(Pickup(1))),
        (p.OrderDict, {"delivery": Pickup(1)}),
        (p.OrderTuple, p.OrderTuple(Pickup(1))),
        (p.OrderStruct, p.OrderStruct(Pickup(1))),
        (p.OrderAttrs, p.OrderAttrs(UUID(int=7))),
        (p.Sum, p.Sum([1, p.Product([p.Sum([2])])])),
        (p.ByPost | p.ByPickup, p.ByPickup()),
        (p.Shipping, p.ByPickup()),
        (p.Aliased, p.ALIASED),
        (p.Page[p.Aliased], p.Page[p.Aliased](items=[p.ALIASED])),
        (pydantic.RootModel[list[date]], pydantic.RootModel[list[date]]([date.min])),
        (p.Open, p.Open(extra=1)),
        (Loose, Loose()),
        (pydantic.HttpUrl, URL),
        (dict[pydantic.HttpUrl, int], {URL: 1}),
        (pydantic.HttpUrl | None, None),
        (pydantic.AwareDatetime, NOON),
        (pydantic.IPvAnyAddress, IPv4Address("192.0.2.1")),
        (pydantic.FilePath, Path(__file__)),
        (pydantic.PositiveInt, 1),
        (pydantic.UUID4 | int, 1),
    ],
    ids=names,
)
def test_a_value_arrives_equal_and_of_its_class(annotation, value):
    arrived = deliver(annotation, value)
    assert (arrived, type(arrived)) == (value, type(value))


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (str, SafeString("<b>"), "<b>"),
        (Any, SafeString("<b>"), "<b>"),
        (str, lazystr("Hello"), "Hello"),
        (int, p.Cents(5), 5),
        (datetime, Moment(2026, 3, 1, 12, tzinfo=UTC), NOON),
        (Mapping[str, int], MappingProxyType({"a": 1}), {"a": 1}),
    ],
    ids=names,
)
def test_an_equivalent_value_arrives_as_the_annotated_class(annotation, value, expected):
    arrived = deliver(annotation, value)
    assert (arrived, type(arrived)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (str, Path("a"), "would arrive as 'a'.* annotate it as PosixPath"),
        (Post, Registered("a"), "Only the annotated class travels. Annotate it as Registered"),
        (list[Cat | Dog], [Cat("a"), Dog("a")], r"would arrive as Dog\(name='a'\).* Literal field"),
        (list[Cat | Dog], [Dog(str(n)) for n in range(1_000)], "would arrive as Cat"),
        (Post | Pickup, 1, "as Pickup, Expected `object`, got `int`; as Post"),
        (pydantic.SecretStr, pydantic.SecretStr("hunter2"), "masks secrets"),
        (pydantic.HttpUrl, "nonsense", "valid URL"),
        (pydantic.AwareDatetime, NOON.replace(tzinfo=None), "timezone"),
        (Doubled, Doubled(n=1), "value.n is 2 but would arrive as 4"),
        (p.Open, p.Open(day=date.min), r"value.model_extra\['day'\] is datetime.date"),
        (Cached, cached(1), "value._hits is 1 but would arrive as 0"),
        (dict[tuple[int, int], int], {(1, 2): 3}, "a JSON key is text or a number"),
        (list[int], [1] * 20 + [True], "Expected `int`, got `bool`"),
        (Annotated[list[Post | Pickup], msgspec.Meta(min_length=1)], [], "length >= 1"),
    ],
    ids=names,
)
def test_a_refusal_gives_the_true_reason(annotation, value, reason):
    with pytest.raises(InvalidPayload, match=reason) as refusal:
        deliver(annotation, value)
    assert "NaN" not in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("annotation", [socket.socket, Callable[[], int], type[int], Connected])
def test_an_annotation_that_can_never_work_is_refused_at_declaration(app, annotation):
    def required(value: annotation): ...

    def optional(value: annotation = None, other: annotation | None = None): ...

    with pytest.raises(ConfigError, match="JSON cannot hold a"):
        app.task(required)
    assert app.task(optional).enqueue(other=None).id


def test_a_required_private_attribute_is_refused_at_declaration():
    with pytest.raises(ConfigError, match=r"Private\._token is private"):
        taking(Private).check_declaration()


def test_a_union_takes_a_body_from_a_newer_sender():
    codec = taking(Post | p.Express | Pickup)
    assert codec.decode(b'{"value":{"address":"a","hours":1,"new":2}}') == {
        "value": p.Express("a", 1)
    }
    assert codec.decode(b'{"value":{"address":"a"}}') == {"value": Post("a")}
    with pytest.raises(InvalidMessage, match=r"missing required field `store`.* - at `\$.value`"):
        codec.decode(b'{"value":{}}')


def test_a_union_that_contains_itself_does_not_take_exponential_time():
    value = 1
    for _ in range(40):
        value = p.Product([value])
    assert deliver(p.Sum | p.Product, value) == value


def test_the_asyncapi_document_describes_unions(app):
    @app.task
    def ship(order: p.Order, total: p.Sum | None = None, how: p.Shipping | None = None): ...

    document = describe(app._registry, __name__)
    (message,) = document["channels"][f"task.{app._registry.name}.ship"]["messages"].values()
    validator = Draft7Validator(message["payload"] | {"components": document["components"]})
    order = {"delivery": {"store": 1}}
    assert validator.is_valid({"order": order, "total": {"terms": [{"terms": [1]}]}, "how": {}})
    assert not validator.is_valid({"order": {"delivery": {"store": "a"}}})
    assert not validator.is_valid({"order": order, "total": {"terms": [{"terms": ["a"]}]}})


def test_a_key_does_not_depend_on_the_class_of_its_value():
    values = [12, SafeString("12"), lazystr("12"), Path("12")]
    assert {to_key("id", to_json_value(value)) for value in values} == {"12"}


def test_importing_postroad_imports_no_optional_library():
    code = """if True:
        import sys, postroad
        @postroad.App("shop").task
        def run(n: int | str): ...
        print({"pydantic", "numpy", "django", "attr"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
@pytest.mark.parametrize(
    ("annotation", "value", "outcome"),
    [
        ("str", """'{"a":["b"]},' * 2**20""", "sent"),
        ("str", """'[["a"' * 2**21""", "sent"),
        ("list[str]", "['x' * 10**6] * 1_000", "over the limit"),
        ("Any", "{'a': (b'x' * 10**6,) * 1_000}", "over the limit"),
        ("Any", "[[[[0] * 1_000] * 1_000] * 1_000] * 1_000", "over the limit"),
        ("Texts", "Texts.model_construct(texts=['x' * 10**6] * 1_000)", "over the limit"),
    ],
)
def test_a_large_payload_is_sent_or_refused_in_bounded_memory(annotation, value, outcome):
    code = f"""if True:
        import resource, pydantic
        from typing import Any
        from postroad.core.codec import Codec
        class Texts(pydantic.BaseModel):
            texts: list[str]
        resource.setrlimit(resource.RLIMIT_AS, (200 * 2**20,) * 2)
        try:
            Codec("large", {annotation}).encode({value}, 20 * 2**20)
            print("sent")
        except TypeError as error:
            print(error)
    """
    assert outcome in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)


@given(st.text('[]{}"\\a'), st.sampled_from([1, 20_000]), st.integers(MAX_DEPTH - 1, MAX_DEPTH + 1))
@settings(max_examples=40)
def test_brackets_in_strings_do_not_count_as_nesting(text, copies, depth):
    value = [text * copies, "["]
    for level in range(depth - 1):
        value = [text, value] if level % 2 else {text: value}
    body = msgspec.json.encode(value)
    if depth <= MAX_DEPTH:
        check_body("deep", body)
    else:
        with pytest.raises(InvalidPayload, match="nests more than"):
            check_body("deep", body)


# The property test draws an annotation together with a strategy for values that match it.

TEXT = st.text(max_size=5)
FINITE = st.floats(allow_nan=False, allow_infinity=False)
DELIVERIES = st.builds(Post, TEXT) | st.builds(Pickup, st.integers())
LEAVES = [
    (int, st.integers()),
    (bool, st.booleans()),
    (float, FINITE),
    (str, TEXT),
    (bytes, st.binary(max_size=5)),
    (Decimal, st.decimals(allow_nan=False)),
    (UUID, st.uuids()),
    (date, st.dates()),
    (datetime, st.datetimes(timezones=st.sampled_from([None, UTC]))),
    (timedelta, st.timedeltas()),
    (Path, st.builds(Path, TEXT)),
    (IPv6Address, st.ip_addresses(v=6)),
    (Fraction, st.fractions()),
    (p.Sku, st.builds(p.Sku, TEXT)),
    (p.Colour, st.sampled_from(p.Colour)),
    (p.Size, st.sampled_from(p.Size)),
    (p.UserId, st.integers()),
    (Post, st.builds(Post, TEXT)),
    (p.Order, st.builds(p.Order, DELIVERIES)),
    (p.OrderTuple, st.builds(p.OrderTuple, DELIVERIES, st.integers())),
    (p.OrderStruct, st.builds(p.OrderStruct, DELIVERIES)),
    (p.OrderAttrs, st.builds(p.OrderAttrs, st.uuids() | TEXT)),
    (p.Shipping, st.sampled_from([p.ByPost(), p.ByPickup(), p.ByPickup(note="a")])),
    (p.Aliased, st.just(p.ALIASED)),
    (
        p.Change,
        st.dictionaries(st.sampled_from(["name", "phone"]), st.none() | TEXT).map(
            p.Change.model_validate
        ),
    ),
    (pydantic.HttpUrl, st.just(URL)),
    (pydantic.PositiveInt, st.integers(min_value=1)),
]


def containers(inner):
    def around(pair):
        annotation, values = pair
        lists = st.lists(values, max_size=2)
        return st.sampled_from(
            [
                (list[annotation], lists),
                (tuple[annotation, ...], lists.map(tuple)),
                (deque[annotation], lists.map(deque)),
                (dict[str, annotation], st.dictionaries(TEXT, values, max_size=2)),
                (dict[int, annotation], st.dictionaries(st.integers(), values, max_size=2)),
                (annotation | None, st.none() | values),
                (p.Box[annotation], st.builds(p.Box, values)),
            ]
        )

    return inner.flatmap(around)


TYPED = st.recursive(st.sampled_from(LEAVES), containers, max_leaves=4)


def shape(value):
    """A value with the class of each of its parts, and the fields that its models have set."""
    if isinstance(value, pydantic.BaseModel):
        return type(value), value, value.model_fields_set
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return type(value), [shape(item) for item in value]
    return (p.Box, shape(value.content)) if isinstance(value, p.Box) else (type(value), value)


@given(TYPED, st.data())
@settings(max_examples=300)
def test_any_value_that_matches_its_annotation_arrives_the_same(typed, data):
    annotation, values = typed
    value = data.draw(values)
    assert shape(deliver(annotation, value)) == shape(value)


@given(TYPED, TYPED, st.data())
@settings(max_examples=300)
def test_any_member_of_any_union_arrives_equal_or_is_refused_as_ambiguous(first, second, data):
    value = data.draw(first[1] | second[1])
    try:
        arrived = deliver(first[0] | second[0], value)
    except InvalidPayload as refusal:
        if "but would arrive as" in str(refusal):
            return
        raise
    assert without_array_classes(arrived) == without_array_classes(value)


def without_array_classes(value):
    """Where an annotation allows both, a tuple may arrive as a list."""
    if isinstance(value, dict):
        return {key: without_array_classes(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [without_array_classes(item) for item in value]
    return p.Box(without_array_classes(value.content)) if isinstance(value, p.Box) else value
