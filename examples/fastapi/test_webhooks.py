import json

import httpx2
import pytest
from sqlalchemy.ext.asyncio import create_async_engine
from webhooks import database, tasks
from webhooks.api import asgi

from postroad.testing import Kit

pytestmark = pytest.mark.anyio


@pytest.fixture
async def kit(tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/test.db"
    database.Session.configure(bind=(engine := create_async_engine(url)))
    async with engine.begin() as db:
        await db.run_sync(database.Base.metadata.create_all)
    with Kit(store=url) as kit:
        yield kit
    await engine.dispose()


@pytest.fixture
async def client(kit):
    """A client of the API, for a customer with one endpoint."""
    transport = httpx2.ASGITransport(asgi)
    async with httpx2.AsyncClient(
        transport=transport, base_url="http://test/customers/acme"
    ) as api:
        await api.post("/endpoints", json={"url": "https://acme.example/hook"})
        yield api


@pytest.fixture
def endpoint(monkeypatch):
    """Gives the answers in `endpoint.answers` and then 200, and notes what it has `received`."""

    def answer(request):
        transport.received.append(json.loads(request.content))
        return transport.answers.pop(0) if transport.answers else httpx2.Response(200)

    transport = httpx2.MockTransport(answer)
    transport.answers, transport.received = [], []
    monkeypatch.setattr(tasks, "http", httpx2.AsyncClient(transport=transport))
    return transport


async def test_retry_after_holds_back_the_endpoints_later_events(kit, client, endpoint):
    endpoint.answers = [httpx2.Response(429, headers={"Retry-After": "600"})]
    await client.post("/events", json={"n": 1})
    await client.post("/events", json={"n": 2})

    await kit.adrain(skip="5m")
    assert endpoint.received == [{"n": 1}]
    await kit.adrain()
    assert endpoint.received == [{"n": 1}, {"n": 1}, {"n": 2}]


async def test_each_attempt_is_logged_once(kit, client, endpoint):
    endpoint.answers = [httpx2.Response(500)]
    await client.post("/events", json={})
    await kit.adrain(twice=True)

    log = (await client.get("/log")).json()
    assert [line["outcome"] for line in log] == ["HTTP 200", "HTTP 200", "HTTP 500"]
    assert kit.dead() == []


async def test_an_endpoint_that_is_gone_is_not_tried_again(kit, client, endpoint):
    endpoint.answers = [httpx2.Response(410)]
    await client.post("/events", json={})
    await kit.adrain()

    assert [letter.attempts for letter in kit.dead()] == [1]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("120", 120), ("0", 1), ("Fri, 01 Jan 2100 00:00:00 GMT", 3600), ("soon", None), ("", None)],
)
def test_retry_after_is_seconds_or_a_date(value, seconds):
    assert tasks.retry_after(httpx2.Response(429, headers={"Retry-After": value})) == seconds
