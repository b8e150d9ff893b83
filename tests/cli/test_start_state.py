"""The worker runs in whatever state it is started in, and whatever handlers do to their loop."""

import subprocess
import sys

import pytest

from tests.support.inline import stats_of
from tests.support.processes import POSTROAD, Process
from tests.support.waiting import until

SHOP = """
import asyncio, sys
from pathlib import Path
from postroad import App

here = Path(__file__).parent
app = App("shop", broker=f"sqlite:///{here}/app.db")

async def leave():
    sys.exit(3)

@app.task(attempts=1, concurrency=1)
async def work(what: str):
    if what == "exit in a subtask":
        await asyncio.create_task(leave())
    if what == "cancel all tasks":
        for task in asyncio.all_tasks():
            task.cancel()
        await asyncio.sleep(0)
    raise ValueError("caf\\xe9")

@app.task
def finish():
    (here / "finished").touch()

if __name__ == "__main__":
    for what in ("exit in a subtask", "cancel all tasks", "fail"):
        work.enqueue(what)
    finish.enqueue()
"""

STATES = {
    "closed streams": "os.closerange(0, 3)",
    "broken pipes": "r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.dup2(w, 2)",
    "ignored signals": "signal(SIGCHLD, SIG_IGN); signal(SIGINT, SIG_IGN)",
    "blocked signals": "pthread_sigmask(SIG_BLOCK, valid_signals())",
    "deleted directory": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "strict Python": (
        "os.environ.update(LC_ALL='C', PYTHONUTF8='0', PYTHONOPTIMIZE='2', PYTHONWARNINGS='error')"
    ),
}


@pytest.mark.parametrize("state", STATES)
def test_a_burst_settles_every_message_and_ends(app, tmp_path, state):
    (tmp_path / "shop.py").write_text(SHOP)
    subprocess.run([sys.executable, "shop.py"], cwd=tmp_path, check=True)
    command = [*POSTROAD, "worker", "shop:app", "--burst"]
    script = (
        f"import os; from signal import *; {STATES[state]}; os.execv({command[0]!r}, {command})"
    )
    env = {"PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": ""}
    worker = Process([sys.executable, "-c", script], tmp_path / "log", env, tmp_path)
    try:
        until(lambda: not worker.is_running())
    finally:
        worker.kill()
    assert worker.wait() == 0, worker.log
    assert (tmp_path / "finished").exists()
    assert "is replaced" not in worker.log
    stats = stats_of(app)["shop.work"]
    assert (stats.ready, stats.unacked, stats.dead) == (0, 0, 3)
