from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx2
from sqlalchemy.dialects.sqlite import insert

from postroad import App, Reject, Snooze, event
from webhooks.database import DATABASE_URL, Attempt, Endpoint, Event, Session

LONGEST_WAIT = 3600

app = App("webhooks", broker=DATABASE_URL, store=DATABASE_URL)
http = httpx2.AsyncClient(timeout=10)


@event("delivery.attempted")
@dataclass
class DeliveryAttempted:
    endpoint_id: int
    event_id: int
    at: datetime
    outcome: str


@app.task(
    "event.deliver",
    key="endpoint_id",  # An endpoint gets its events one at a time, in order.
    tenant="customer",  # Customers take turns, and each has these two limits.
    tenant_concurrency=4,
    tenant_rate="10/s",
    concurrency=100,
    timeout="30s",
    expires="3d",  # A snooze costs no attempt, so only this ends an endless "try later".
)
async def deliver(customer: str, endpoint_id: int, event_id: int) -> None:
    async with Session() as db:
        url = (await db.get_one(Endpoint, endpoint_id)).url
        payload = (await db.get_one(Event, event_id)).payload

    async def log(outcome: str) -> None:
        await app.apublish(DeliveryAttempted(endpoint_id, event_id, datetime.now(UTC), outcome))

    try:
        # A crash can repeat this request. The id lets the receiver skip the repeat.
        response = await http.post(url, json=payload, headers={"Webhook-Id": str(event_id)})
    except httpx2.RequestError as error:
        await log(type(error).__name__)
        raise
    await log(f"HTTP {response.status_code}")

    if response.status_code in (429, 503) and (seconds := retry_after(response)):
        raise Snooze(seconds)  # The endpoint's later events wait too.
    if response.status_code == 410:
        raise Reject(f"Endpoint {endpoint_id} of {customer} is gone.")
    response.raise_for_status()  # Any other failure is retried, with a growing backoff.


def retry_after(response: httpx2.Response) -> float | None:
    """The wait that the response asks for, as seconds or as a date. It is kept within reason."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError, TypeError):
        if value.isdecimal():
            seconds = int(value)
        else:
            seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
        return min(max(seconds, 1), LONGEST_WAIT)
    return None


@app.on(DeliveryAttempted, batch_size=500, batch_wait="1s")
async def write_log(attempts: list[DeliveryAttempted]) -> None:
    async with Session.begin() as db:  # A crash can repeat a batch, so known rows are skipped.
        await db.execute(insert(Attempt).on_conflict_do_nothing(), list(map(asdict, attempts)))
