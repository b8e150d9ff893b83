"""An app with results, a workflow, debounce, tenants and a schedule. It uses only the public API.

As a script, it calls the function that its argument names. Some handlers return `SOURCE`, which
shows the version of Postroad that ran them.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import postroad
from postroad import App, TaskFailed, event, wait_for

SOURCE = str(Path(postroad.__file__).parents[1])
FOLDER, TIMEOUT = Path(os.environ["FOLDER"]), float(os.environ["TIMEOUT"])

app = App("orders")


@event("order.approved")
@dataclass
class Approved:
    by: str


@app.task(keep_result=True)
def charge() -> str:
    return SOURCE


@app.task(key="page", debounce=0.1, keep_result=True)
def index(page: str, version: int) -> int:
    return version


@app.task(priority="normal", keep_result=True)
def notify() -> str:
    return SOURCE


@app.task(tenant="customer", tenant_concurrency=1, keep_result=True)
def export(customer: str) -> str:
    return SOURCE


@app.task
def report(customer: str) -> None:
    (FOLDER / f"report for {customer}").touch()


@app.workflow
def fulfil() -> list[str]:
    first = charge.enqueue().result()
    (FOLDER / "charged").touch()
    approved = wait_for(Approved)
    return [first, approved.by, charge.enqueue().result()]


def start():
    fulfil.using(id="order").enqueue()
    charge.using(id="kept").enqueue().result(TIMEOUT)
    index.enqueue("home", 1).result(TIMEOUT)


def leave_waiting():
    fulfil.receipt("order").signal(Approved("sales"))
    index.using(id="earlier").enqueue("home", 2)
    index.using(id="last").enqueue("home", 3)
    notify.using(id="urgent", priority="high").enqueue()
    export.using(id="limited").enqueue("acme")
    report.schedule("acme", every=1).save("acme")


def print_results():
    tasks = {"order": fulfil, "kept": charge, "last": index, "urgent": notify, "limited": export}
    results = {name: task.receipt(name).result(TIMEOUT) for name, task in tasks.items()}
    try:
        results["earlier"] = index.receipt("earlier").result(TIMEOUT)
    except TaskFailed:
        results["earlier"] = index.receipt("earlier").status().state
    print(json.dumps(results))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
