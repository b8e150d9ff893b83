import os
from datetime import datetime

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///webhooks.db")

engine = create_async_engine(DATABASE_URL, connect_args={"timeout": 30})
Session = async_sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Endpoint(Base):
    """A URL to which a customer wants its events sent."""

    __tablename__ = "endpoints"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(index=True)
    url: Mapped[str]


class Event(Base):
    __tablename__ = "events"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    payload: Mapped[dict] = mapped_column(JSON)


class Attempt(Base):
    """A line of the delivery log."""

    __tablename__ = "attempts"

    endpoint_id: Mapped[int] = mapped_column(ForeignKey(Endpoint.id), primary_key=True)
    at: Mapped[datetime] = mapped_column(primary_key=True)
    event_id: Mapped[int] = mapped_column(ForeignKey(Event.id))
    outcome: Mapped[str]
