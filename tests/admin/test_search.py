import pytest

from postroad.admin.search import Match, Search
from postroad.core.envelope import Envelope

BODY = (
    rb'{"order_id":42,"total":7.0,"paid":false,"big":12345678901234567890123,'
    rb'"customer":{"Name":"Ren\u00e9e O\"Neil","id":"C-9"},"lines":[{"sku":"a=b"}]}'
)
EXPECTED = {
    Match.EXACT: [
        *("42", " 42 ", '"42"', "order_id=42", "ORDER_ID = 42", "order_id: 42", "order_id==42"),
        *('"order_id": 42', '"order_id": 42,', "'order_id': '42'", '{"order_id": 42}'),
        *('"order_id": 42,\n  "paid": false', "paid=False", "total=7", "total=7.00"),
        *("customer.id=c-9", "id=C-9", "sku=a=b", "a=b", 'RENÉE O"NEIL', "12345678901234567890123"),
        *(r'"Name": "Renée O\"Neil",', "MESSAGE-1", "flow-1", "Shop-7", "key=shop-7", "tid=flow-1"),
    ],
    Match.PARTIAL: ["", "4", "renée", "shop-", "valueerror: no", "customer"],
    Match.NONE: [
        *("420", "order_id=4", "order_id=7", "id=42", '"order_id": 42, "paid": true', "message"),
        *("12345678901234567890124", "[" * 5_000, ".*", '""'),
    ],
}


@pytest.mark.parametrize("expected", EXPECTED)
def test_what_a_search_text_matches(expected):
    envelope = Envelope("message-1", "work", "shop-7", "flow-1", None, 0, BODY)
    found = {text: Search(text).match(envelope, "ValueError: no") for text in EXPECTED[expected]}
    assert found == dict.fromkeys(found, expected)


@pytest.mark.parametrize("body", [b"\xff42", b"[" * 5_000 + b"42", b'{"n": 42'])
def test_a_body_that_is_not_json_is_searched_as_text(body):
    assert Search("42").match(Envelope("a", "work", None, "b", None, 0, body)) is Match.PARTIAL
