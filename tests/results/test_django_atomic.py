"""Receipts inside Django's `atomic()`."""

import subprocess
import sys

from tests.support.waiting import TIMEOUT

PROGRAM = """
import asyncio
from contextlib import suppress

import django
from django.conf import settings
from django.db import transaction
from postroad import App

app = App("shop", broker="sqlite:///db.sqlite3")
settings.configure(
    INSTALLED_APPS=["postroad.integrations.django"],
    POSTROAD_APP="__main__:app",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}},
)
django.setup()

@app.task(keep_result=True)
def double(n: int) -> int:
    return 2 * n

kept, cancelled = double.enqueue(1), double.enqueue(2)
with suppress(KeyError), transaction.atomic():
    never_sent = double.enqueue(3)
    kept.cancel()
    raise KeyError
with transaction.atomic():
    sent = double.enqueue(4)
    cancelled.cancel()
    try:
        sent.result(30)
    except ValueError as error:
        print(error)

async def work():
    async with app.running():
        print(await kept.aresult(30), await sent.aresult(30))

asyncio.run(work())
print(never_sent.status().state, cancelled.status().state)
"""


def test_sends_and_cancels_join_atomic_and_a_wait_inside_it_is_refused(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    refusal, values, states = done.stdout.splitlines()
    assert refusal.endswith("Wait for its result after that block.")
    assert (values, states) == ("2 8", "unknown cancelled")
