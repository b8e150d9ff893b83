import threading
from dataclasses import dataclass

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from mysite.bus import app
from orders.models import Order

from postroad import current, event, wait_for

seen = []


@app.task
def note(value: int):
    seen.append(value)


@event("order.approved")
@dataclass
class Approved:
    by: str


@app.workflow
def approval() -> str:
    return wait_for(Approved).by


@app.task(once=True)
def fail_after_the_commit(explicit: bool):
    seen.append(current().attempt)
    with transaction.atomic():
        if explicit:
            with app.transaction(connection):
                note.enqueue(0)
        else:
            note.enqueue(0)
    if current().attempt == 1:
        raise KeyError


def _note_connection():
    seen.append((threading.current_thread(), connection.connection))


@app.task(attempts=1)
def query(fail: bool):
    Order.objects.count()
    _note_connection()
    if fail:
        raise KeyError


@app.task
async def aquery():
    await Order.objects.acount()
    await sync_to_async(_note_connection)()


@app.task
async def count():
    seen.append(await Order.objects.acount())


@app.task(attempts=1, concurrency=1)
def outlive_a_restart(n: int):
    """Leaves its thread with a connection that the server has ended."""
    other = connection.copy()
    with connection.cursor() as ours, other.cursor() as theirs:
        ours.execute("SELECT pg_backend_pid()")
        theirs.execute("SELECT pg_terminate_backend(%s, 30000)", ours.fetchone())
    other.close()
    print(n)
