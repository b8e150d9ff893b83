"""Logging set-ups, sync lifespans and programs, as ordinary apps have them."""

import textwrap

import pytest

from tests.support.processes import POSTROAD, Process, is_alive
from tests.support.waiting import until

HEADER = """
import asyncio, io, logging, logging.config, os, subprocess, sys
from contextlib import contextmanager
from pathlib import Path
from postroad import App, Reject, current

app = App("shop", broker="sqlite:///app.db")
"""

SEND_ONCE = """
if not Path("sent").exists():
    Path("sent").touch()
    work.enqueue()
"""


@pytest.fixture
def run_worker(tmp_path):
    """Runs a worker until it has handled one call of the task `work`. Returns its output."""

    def run(*sources):
        source = "\n".join(map(textwrap.dedent, [HEADER, *sources, SEND_ONCE]))
        (tmp_path / "shop.py").write_text(source)
        command = [*POSTROAD, "worker", "shop:app", "--burst"]
        worker = Process(command, tmp_path / "log", cwd=tmp_path)
        try:
            assert worker.wait() == 0, worker.log
        finally:
            worker.kill()
        return worker.log

    return run


LOGGING_SET_UPS = {
    "dictConfig": """
        def set_up():
            handlers = {"all": {"class": "logging.StreamHandler"}}
            root = {"handlers": ["all"]}
            logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})
        """,
    "fileConfig": """
        def set_up():
            sections = "[loggers]", "keys=root", "[handlers]", "keys=", "[formatters]", "keys="
            text = "\\n".join([*sections, "[logger_root]", "handlers="])
            logging.config.fileConfig(io.StringIO(text))
        """,
    "basicConfig": """
        def set_up():
            logging.basicConfig(format="%(message)s", force=True)
        """,
    "django": """
        def set_up():
            import django.conf
            django.conf.settings.configure(LOGGING={"version": 1})
            django.setup()
        """,
}


@pytest.mark.parametrize("name", LOGGING_SET_UPS)
@pytest.mark.parametrize("when", ["import", "lifespan"])
def test_no_logging_set_up_hides_a_dead_letter(run_worker, name, when):
    in_lifespan = """
        @app.lifespan
        def configure():
            set_up()
            yield
        """
    task = """
        @app.task("work")
        def work():
            raise Reject("no such order")
        """
    log = run_worker(LOGGING_SET_UPS[name], "set_up()" if when == "import" else in_lifespan, task)
    assert log.count("Dead-lettered") == 1


def test_sync_lifespans_may_use_djangos_orm_the_running_loop_or_a_loop_of_their_own(run_worker):
    log = run_worker(
        """
        import django.conf
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}
        django.conf.settings.configure(DATABASES={"default": database})
        from django.db import connection

        def query(n):
            return connection.cursor().execute(f"SELECT {n}").fetchone()[0]

        @app.lifespan
        def uses_the_orm():
            print("<orm>")
            print(f"<{query(1)}>")
            yield
            print(f"<{query(2)}>")

        @app.lifespan
        def starts_a_task():
            global background
            print("<task>")
            background = asyncio.get_running_loop().create_task(asyncio.sleep(0, "<3>"))
            yield

        @app.lifespan
        def wants_the_loop_at_its_end():
            yield
            print(f"<{asyncio.get_running_loop().is_running()}>")

        @app.lifespan
        def runs_its_own_loop():
            print(asyncio.run(asyncio.sleep(0, "<4>")))
            yield
            print(asyncio.run(asyncio.sleep(0, "<5>")))

        @app.task("work")
        async def work():
            print(await background)
            print(f"<{os.environ.get('DJANGO_ALLOW_ASYNC_UNSAFE')}>")
        """
    )
    printed = [line[1:-1] for line in log.splitlines() if line.startswith("<")]
    assert printed == ["orm", "1", "task", "4", "3", "None", "5", "True", "2"]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_retry_never_runs_beside_the_program_of_a_call_that_timed_out(
    run_worker, tmp_path, isolate
):
    log = run_worker(
        f"""
        import psutil

        def is_alive(pid):
            return psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"

        options = dict(timeout=1, attempts=2, min_backoff=0.1, isolate={isolate})

        @app.task("work", key="order", **options)
        def work(order: str = "a"):
            if not Path("pid").exists():
                subprocess.run("sleep 600 & echo $! > pid; wait", shell=True)
            else:
                print("beside the old program:", is_alive(int(Path("pid").read_text())))
        """
    )
    assert "beside the old program: False" in log
    until(lambda: not is_alive(int((tmp_path / "pid").read_text())))
