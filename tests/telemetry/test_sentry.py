"""Dead letters in Sentry, with the real SDK and a transport that writes to a file."""

import json
import logging
import os
import subprocess
import sys

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import EventHandler

from tests.support.waiting import TIMEOUT

SHOP = """
import json, os, sentry_sdk
from postroad import App, Reject, current, use_tid

class ToFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("events.jsonl", "a") as events:
                events.write(json.dumps(event) + "\\n")

def set_up():
    sentry_sdk.init("http://key@127.0.0.1:1/1", transport=ToFile)

if "ONLY_IN_THE_WORKER" not in os.environ:
    set_up()
app = App("shop", broker="sqlite:///shop.db")

def fail():
    raise KeyError(current().attempt)

async def fail_async():
    fail()

def mend():
    if current().attempt == 1:
        fail()

def reject():
    raise Reject("no")

def die():
    os._exit(7)

options = {"attempts": 2, "min_backoff": 0.01}
tasks = [app.task(each, **options) for each in (fail, fail_async, mend, reject)]
tasks += [app.task("isolated", isolate=True, **options)(fail)]
tasks += [app.task("die", isolate=True, attempts=1)(die)]
"""

SEND_ALL = """
from shop import *
with use_tid("flow"):
    [task.enqueue() for task in tasks]
"""

RUN_EMBEDDED = """
import asyncio
from shop import *

async def main():
    set_up()
    tasks[4].enqueue()
    async with app.running():
        while not os.path.exists("events.jsonl"):
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


def events_after(folder, *commands, env=None):
    (folder / "shop.py").write_text(SHOP)
    for command in commands:
        options = {"cwd": folder, "env": os.environ | (env or {}), "timeout": 2 * TIMEOUT}
        subprocess.run([sys.executable, *command], check=True, **options)
    return list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))


def test_each_dead_letter_gives_one_event_and_a_retry_none(tmp_path):
    worker = ["-m", "postroad", "worker", "shop:app", "--burst"]
    events = events_after(tmp_path, ["-c", SEND_ALL], worker)
    errors = {event["tags"]["queue"]: event["exception"]["values"][-1] for event in events}
    assert [event["tags"]["tid"] for event in events] == ["flow"] * 5
    assert errors.pop("shop.reject")["type"] == "Reject"
    assert errors.pop("shop.die")["type"] == "ChildDied"
    assert errors.keys() == {"shop.fail", "shop.fail_async", "shop.isolated"}
    for error in errors.values():
        assert (error["type"], error["value"]) == ("KeyError", "2")
        assert error["stacktrace"]["frames"][-1]["function"] == "fail"


def test_the_worker_reports_for_a_child_that_has_no_sdk(tmp_path):
    (event,) = events_after(tmp_path, ["-c", RUN_EMBEDDED], env={"ONLY_IN_THE_WORKER": "1"})
    assert event["exception"]["values"] == [{"type": "KeyError", "value": "2"}]
    assert "in fail" in event["extra"]["traceback"]


@pytest.fixture
def events():
    """Has the SDK make events of logged errors, as its version 2 does by default."""
    caught = []

    class ToList(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            caught.extend(filter(None, [envelope.get_event()]))

    handler = EventHandler(logging.ERROR)
    logging.getLogger("postroad").addHandler(handler)
    # Integrations would patch this process for good.
    sentry_sdk.init("http://key@127.0.0.1:1/1", transport=ToList, default_integrations=False)
    yield caught
    logging.getLogger("postroad").removeHandler(handler)
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_the_log_line_gives_no_second_event(app, postroad_kit, events):
    app.task("fail", attempts=1)(lambda: 1 / 0).enqueue()
    postroad_kit.drain()
    logging.getLogger("postroad").error("another error")
    assert [event.get("tags", {}).get("queue") for event in events] == ["shop.fail", None]
