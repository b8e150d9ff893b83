"""An app with results and workflows, for the tests of the operator's commands."""

import json
from collections import Counter
from dataclasses import dataclass
from unittest.mock import patch

from postroad import App, Reject, TaskFailed, current, event, results, sleep, wait_for
from tests.support.cli import call_cli
from tests.support.inline import stats_of, work_until
from tests.support.waiting import TIMEOUT, until


@event("order.approved")
@dataclass
class Approved:
    by: str


class Shop:
    """Its workers run inside the test's process. `charge` rejects the numbers in `declined`."""

    def __init__(self, site, blobs=None):
        site.use_store()
        urls = {"broker": site.rig.url, "store": site.store, "blobs": blobs}
        self.env = {f"POSTROAD_{name.upper()}": url or "" for name, url in urls.items()}
        self.app = app = App("shop", **urls)
        self.declined, self.charged = set(), Counter()

        @app.task("card.charge", keep_result=True)
        def charge(n: int, note: str = "") -> int:
            if n in self.declined:
                raise Reject(f"card {n} is declined")
            self.charged[n] += 1
            return n * 10

        @app.task("card.hold", keep_result=True)
        def hold() -> None:
            until(lambda: current().cancelled)

        @app.task("card.store", keep_result="30d", once="n")
        def store(n: int) -> int:
            return charge(n)

        @app.task("text.echo", keep_result=True)
        def echo(text: str) -> str:
            return text

        @App("shop", **urls).task("letter.send")
        def send_letter(n: int) -> None:
            """It is on an App of its own, so that the workers here leave its queue alone."""

        @app.workflow("order.pay")
        def pay(numbers: list[int], note: str = "") -> int:
            if not numbers:
                raise Reject("nothing to pay")
            return sum(results([charge.enqueue(n) for n in numbers]))

        @app.workflow("order.place")
        def place(n: int) -> int:
            return pay.enqueue([n]).result()

        @app.workflow("order.compensate")
        def compensate(n: int) -> None:
            try:
                charge.enqueue(n).result()
            except TaskFailed:
                charge.enqueue(-n).result()
                raise

        @app.workflow("order.notify")
        def notify(count: int) -> None:
            results([send_letter.enqueue(n) for n in range(count)])

        @app.workflow("order.approve")
        def approve(note: str = "") -> int:
            wait_for(Approved, timeout="7d")
            return len(note)

        @app.workflow("order.remind")
        def remind(seconds: float) -> None:
            sleep(seconds)

        self.charge, self.hold, self.store, self.echo = charge, hold, store, echo
        self.pay, self.place, self.compensate = pay, place, compensate
        self.notify, self.approve, self.remind = notify, approve, remind
        self.connections = app._registry.connections()

    def cli(self, *args, env=None, **options):
        with patch("postroad.client.results.tracker._FOLLOW_UP_WAIT", TIMEOUT):
            return call_cli(*args, env=self.env | (env or {}), **options)

    def json(self, *args, **options):
        done = self.cli(*args, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def dead(self):
        """How many dead letters each queue has, where it has any."""
        return {name: stats.dead for name, stats in stats_of(self.app).items() if stats.dead}

    def work_until(self, condition):
        """A stopping worker gives up on slow writes. This one waits, since tests read them."""
        with (
            patch("postroad.worker.worker.SETTLE_TIMEOUT", TIMEOUT),
            patch("postroad.telemetry.history._FLUSH_TIMEOUT", TIMEOUT),
            patch("postroad.worker.maintenance.heartbeat._WITHDRAW_TIMEOUT", TIMEOUT),
        ):
            work_until(self.app, condition)

    def work_until_dead(self, counts):
        self.work_until(lambda: self.dead() == counts)

    def finish(self, receipt):
        """Work until the message has ended, and return its result."""
        self.work_until(lambda: receipt.status().finished_at)
        return receipt.result(timeout=0)

    def suspend(self, *receipts):
        """Work until each of these workflows has run and waits."""
        statuses = lambda: [receipt.status() for receipt in receipts]  # noqa: E731
        self.work_until(lambda: all(s.attempt and s.state == "waiting" for s in statuses()))
