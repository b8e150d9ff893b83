"""The supervisor and its processes."""

import os
import signal
import sqlite3
import sys
from textwrap import dedent

import psutil
import pytest

from tests.support.processes import POSTROAD, Process, is_alive
from tests.support.waiting import until

SHOP = """
import logging, os, sys
from postroad import App

app = App("shop")

@app.task(lease=1)
def greet(name: str):
    if name == "poison":
        os._exit(1)
    logging.getLogger("shop").info("hello %s", name)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    started = []

    def start(*command):
        started.append(Process(command, tmp_path / f"{len(started)}.log", cwd=tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("shopp:app", "Did you mean 'shop'"),
        ("shop.py:app", "such as shop:app"),
        ("shop", "Use shop:app"),
        ("shop:greet", "Use shop:app"),
        ("shop:app --only billing.*", "matches none of the queues: shop.greet"),
        ("shop:app --broker sqlite:///no/such.db --processes 2", "cannot be opened"),
    ],
)
def test_a_worker_that_cannot_start_says_why_and_exits(cli_process, start, arguments, told):
    done = cli_process("worker", *arguments.split())
    assert done.returncode == 2
    assert told in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("bug", ["import missing_package", "@app.lifespan\ndef up():\n yield 1/0"])
def test_a_bug_at_start_up_shows_its_traceback(cli_process, tmp_path, bug):
    (tmp_path / "shop.py").write_text(SHOP + bug)
    done = cli_process("worker", "shop:app")
    assert (done.returncode, 'shop.py", line' in done.stderr) == (2, True)


def test_a_handlers_own_log_lines_name_its_message(cli, cli_process, start):
    cli("enqueue", "shop.greet", '{"name": "Ann", "tid": "t1"}')
    log = cli_process("worker", "shop:app", "--burst").stderr
    (line,) = [line for line in log.splitlines() if "Ann" in line]
    assert "hello Ann [queue=shop.greet id=" in line
    assert line.endswith("tid=t1 attempt=1]")


def test_reload_picks_up_a_change_and_outlives_a_broken_file(cli, start, tmp_path):
    worker = start(*POSTROAD, "worker", "shop:app", "--reload")
    until(lambda: worker.consumers)
    (tmp_path / "shop.py").write_text(SHOP + "def broken(")
    until(lambda: "Waiting for a file to change" in worker.log)
    (tmp_path / "shop.py").write_text(SHOP.replace("hello", "good day"))
    cli("enqueue", "shop.greet", '{"name": "Ann"}')
    until(lambda: "good day Ann" in worker.log)
    assert worker.stop() == 0


@pytest.mark.parametrize("importable", [True, False])
def test_poison_is_parked_under_running_too(cli, start, tmp_path, importable):
    host = dedent("""
        import asyncio
        async def main():
            async with app.running():
                await asyncio.sleep(600)
        asyncio.run(main())
    """)
    (tmp_path / "host.py").write_text(("from shop import app" if importable else SHOP) + host)
    cli("enqueue", "shop.greet", '{"name": "poison"}')
    if not importable:  # Skip most of the way to the backstop.
        db = sqlite3.connect(tmp_path / "postroad.db", isolation_level=None)
        db.execute("UPDATE postroad_messages SET crashes = 18")
        db.close()
    for _ in range(2):
        assert start(sys.executable, "host.py").wait() == 1
    survivor = start(sys.executable, "host.py")
    until(lambda: "WorkerKilled" in cli("dead", "list", "shop.greet").stdout)
    assert survivor.is_running()


@pytest.mark.on("sqlite")
class TestSupervisor:
    def test_a_dead_process_is_replaced(self, site):
        worker = site.worker("--processes", "2")
        until(lambda: len(worker.consumers) == 2)
        os.kill(worker.consumers[0], signal.SIGKILL)
        until(lambda: len(worker.consumers) == 3)
        assert worker.stop() == 0
        assert not any(map(is_alive, worker.consumers))

    def test_a_killed_supervisor_leaves_no_orphans(self, site, kind):
        site.deploy(kind=kind)
        site.work.enqueue(1, script=["hang:never"])
        worker = site.worker("--processes", "2", "--grace", "10m")
        site.wait_started()
        children = [child.pid for child in psutil.Process(worker.pid).children()]
        worker.send(signal.SIGKILL)
        until(lambda: not any(map(is_alive, children)))
        assert len(children) == 2

    def test_a_killed_worker_takes_its_suspects_process_with_it(self, site):
        site.deploy(lease=1)
        site.work.enqueue(1, script=["hang:never"])
        worker = site.worker()
        for count in (1, 2):
            os.kill(site.wait_started(count)[-1].pid, signal.SIGKILL)
        suspect = site.wait_started(3)[-1].pid
        assert suspect not in worker.consumers
        os.kill(worker.consumers[-1], signal.SIGKILL)
        until(lambda: not is_alive(suspect))

    def test_ctrl_c_stops_cleanly_and_a_second_one_hurries(self, site):
        site.work.enqueue(1, script=["wait:never"])
        worker = site.worker("--grace", "10m")
        site.wait_started()
        worker.send_to_group(signal.SIGINT)
        until(lambda: "no longer taking" in worker.log and "Stopping" in worker.log)
        worker.send_to_group(signal.SIGINT)
        assert worker.wait() == 0
        assert "Traceback" not in worker.log
        assert site.stats().ready == 1
