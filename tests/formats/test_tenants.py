"""What is stored for tenants. The names and samples here are never changed."""

from datetime import date
from enum import Enum
from uuid import UUID

import msgspec
import pytest

from postroad.core.envelope import Envelope
from postroad.core.tenant_limits import HeldSlots, TenantState, WaitingWorker


class Plan(Enum):
    FREE = "free"


@pytest.mark.parametrize(
    ("kind", "value", "name"),
    [
        (str, "größe 7", "größe 7"),
        (int, 7, "7"),
        (str | None, None, ""),
        (Plan, Plan.FREE, "free"),
        (date, date(2030, 1, 2), "2030-01-02"),
        (UUID, UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (str, "\n", "01ba4719c80b6fe911b091a7c05124b64eeece964e09c058ef8f9805daca546b"),
    ],
)
def test_a_tenant_has_the_same_name_in_the_header_and_by_the_body(app, kind, value, name):
    @app.task(tenant="customer")
    def deliver(customer: kind): ...

    assert deliver._handler.tenant_header({"customer": value}) == {"tenantname": name}
    assert deliver._handler.tenant_of(bare(msgspec.json.encode({"customer": value}))) == name


def test_the_name_of_a_tenant_of_several_fields(app):
    @app.task(tenant=("shop", "region"))
    def deliver(shop: int, region: str = "eu"): ...

    assert deliver._handler.tenant_header({"shop": 7}) == {"tenantname": '["7","eu"]'}
    assert deliver._handler.tenant_of(bare(b'{"shop": 7}')) == '["7","eu"]'
    assert deliver._handler.tenant_of(bare(b"\xff not JSON")) == ""


def test_a_tenants_record():
    stored = b'{"version":5,"next_start":9.5,"slots":{"w1":[2,30.0]},"waiters":{"w2":[1.0,3.0]}}'
    assert msgspec.json.decode(stored, type=TenantState) == TenantState(
        version=5,
        next_start=9.5,
        slots={"w1": HeldSlots(2, 30)},
        waiters={"w2": WaitingWorker(1, 3)},
    )


def bare(body):
    return Envelope("id", "deliver", None, "tid", None, 1e9, body)
