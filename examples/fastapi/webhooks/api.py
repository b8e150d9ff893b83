from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI
from pydantic import HttpUrl
from sqlalchemy import select

from postroad.integrations.asgi import TIDMiddleware
from webhooks import receiver
from webhooks.database import Attempt, Base, Endpoint, Event, Session, engine
from webhooks.tasks import app, deliver, http


@asynccontextmanager
async def lifespan(_: FastAPI):
    async with engine.begin() as db:
        await db.run_sync(Base.metadata.create_all)
    async with http, app.running():  # The worker runs inside the server.
        yield
    await engine.dispose()


api = FastAPI(title="Webhooks", lifespan=lifespan)
api.include_router(receiver.router)
asgi = TIDMiddleware(api)


@api.post("/customers/{customer}/endpoints", status_code=201)
async def add_endpoint(customer: str, url: Annotated[HttpUrl, Body(embed=True)]):
    async with Session.begin() as db:
        db.add(endpoint := Endpoint(customer=customer, url=str(url)))
        await db.flush()
        return {"id": endpoint.id}


@api.post("/customers/{customer}/events", status_code=202)
async def send_event(customer: str, payload: dict[str, Any]):
    """Send an event to each of the customer's endpoints."""
    async with Session.begin() as db, app.transaction(db):
        db.add(event := Event(customer=customer, payload=payload))
        await db.flush()
        for endpoint in await db.scalars(select(Endpoint).filter_by(customer=customer)):
            await deliver.aenqueue(customer, endpoint.id, event.id)
        return {"id": event.id}


@api.get("/customers/{customer}/log")
async def show_log(customer: str):
    """The customer's latest 100 attempts, the newest first."""
    attempts = select(Attempt.__table__).join(Endpoint).filter_by(customer=customer)
    async with Session() as db:
        rows = await db.execute(attempts.order_by(Attempt.at.desc()).limit(100))
        return rows.mappings().all()
