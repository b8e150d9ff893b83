"""What Postroad needs of the Python that it is installed in."""

import subprocess
import sys

from tests.support.processes import run_cli

OPTIONAL = {
    *("pika", "psycopg", "redis", "confluent_kafka", "boto3", "botocore"),
    *("starlette", "uvicorn", "jinja2", "django", "sqlalchemy", "pydantic", "pytest"),
}

# The standard library has branches of its own for Windows, so it is imported first.
WITHOUT_POSIX = """
import asyncio, multiprocessing, os, pathlib, select, shutil, signal, socket, subprocess, sys
import tempfile, threading

for name in "fcntl grp posix pty pwd readline resource syslog termios tty uvloop".split():
    sys.modules[name] = None
for module, names in {
    os: "fork forkpty register_at_fork getuid geteuid getgid getpgid killpg setsid mkfifo uname"
        " getloadavg sched_getaffinity fchown chown O_NONBLOCK O_DIRECTORY O_CLOEXEC",
    signal: "SIGKILL SIGHUP SIGQUIT SIGALRM SIGCHLD SIGUSR1 SIGUSR2 SIGPIPE SIGSTOP SIGCONT alarm"
        " setitimer pthread_kill pthread_sigmask sigwait pause",
    socket: "AF_UNIX SO_REUSEPORT",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
socket.socketpair.__defaults__ = (1, *socket.socketpair.__defaults__[1:])
del asyncio.SelectorEventLoop.add_signal_handler

def refuse_posix_options(self, *args, start=subprocess.Popen.__init__, **options):
    assert not any(map(options.get, ("pass_fds", "preexec_fn", "start_new_session")))
    start(self, *args, **options)

subprocess.Popen.__init__ = refuse_posix_options
"""

SHOP = """
import os
from postroad import App

app = App("shop")

@app.task(once=True)
def first():
    second.enqueue()

@app.task
async def second():
    print("has fork:", hasattr(os, "fork"))
"""


def modules_after(script):
    command = [sys.executable, "-c", f"{script}; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True).split())


def test_importing_loads_no_client_or_framework():
    modules = "postroad, postroad.testing, postroad.integrations.asgi, postroad.cli"
    script = f"import sys, {modules}; postroad.cli.build()"
    loaded = modules_after(script)
    assert "postroad.app" in loaded
    assert loaded & OPTIONAL == set()


def test_a_supervisor_loads_nothing_that_only_its_children_need():
    loaded = modules_after("import sys, postroad.cli; postroad.cli.build(['worker'])")
    assert "postroad.worker.process.supervisor" in loaded
    assert loaded & {"asyncio", "rich", "postroad.client.registry"} == set()


def test_only_what_is_used_is_loaded():
    script = """
import sys, postroad
assert "App" in dir(postroad) and "msgspec" not in sys.modules
from postroad import Reject, Retry, current, event, use_tid
assert "asyncio" not in sys.modules
from postroad import App
assert "asyncio" in sys.modules and postroad.event is event
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_worker_runs_without_what_only_posix_has(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX)
    (tmp_path / "shop.py").write_text(SHOP)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path)}}
    sent = run_cli("enqueue", "shop.first", **options)
    worked = run_cli("worker", "shop:app", "--burst", "--processes", 2, **options)
    assert "sitecustomize" not in sent.stderr
    assert (worked.returncode, worked.stdout) == (0, "has fork: False\n"), worked.stderr
