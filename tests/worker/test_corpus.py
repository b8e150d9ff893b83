"""Runs corpus.py as a script and in workers, and compares the results."""

import json
import sys

import pytest

from tests.support.processes import POSTROAD, Process
from tests.worker import corpus

pytestmark = pytest.mark.xdist_group("corpus")  # The tests share the runs.

WAYS = "threads", "loop", "isolated"


class Run:
    def __init__(self, folder, *commands):
        self._folder = folder
        env = {"CORPUS": str(folder), "POSTROAD_BROKER": f"sqlite:///{folder}/app.db"}
        for command in commands:
            process = Process(command, folder / "log", env)
            try:
                assert process.wait() == 0, process.log
            finally:
                process.kill()
                print(process.log)
        self.log = process.log

    def results(self, file, name):
        lines = (self._folder / f"{file}.jsonl").read_text().splitlines()
        return [result for found, result in map(json.loads, lines) if found == name]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("script"), [sys.executable, "-m", "tests.worker.corpus"])


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    return request.param


@pytest.fixture(scope="module")
def worker(way, tmp_path_factory):
    """Each case runs twice, so the second call shows what the first has left behind."""
    cases = [name for name, (_, ways) in corpus.CASES.items() if way in ways]
    names = [*corpus.ERRORS, *cases, *cases, "atexit"]
    task = {"threads": "on_threads", "loop": "on_loop", "isolated": "isolated"}[way]
    send = f"from tests.worker.corpus import *\nfor name in {names}: {task}.enqueue(name)"
    work = [*POSTROAD, "worker", "tests.worker.corpus:app", "--burst"]
    return Run(tmp_path_factory.mktemp(way), [sys.executable, "-c", send], work)


def test_each_case_gives_what_it_gives_in_a_script(script, worker, way):
    names = [name for name, (_, ways) in corpus.CASES.items() if way in ways]
    expected = {name: script.results("script", name) * 2 for name in names}
    assert all(expected.values())
    assert {name: worker.results(way, name) for name in names} == expected


def test_the_cases_work_in_a_script(script):
    failed = {name for name in corpus.CASES if "<class" in script.results("script", name)[0]}
    # The alarm is meant to raise, and Python 3.14 has no default event loop.
    assert failed <= {"alarm", "default_event_loop", "closed_default_event_loop"}
    assert script.results("script", "decimal_precision") == ["Decimal('1469.1264')"]


def test_awkward_exceptions_reach_recover_as_they_were_raised(worker, way):
    expected = list(corpus.ERRORS)
    if way == "loop":  # Python replaces a StopIteration that leaves a coroutine.
        expected[expected.index("StopIteration")] = "RuntimeError"
    assert worker.results("errors", way) == list(map(repr, expected))


def test_a_send_from_a_fork_arrives(worker):
    assert len(worker.results("forks", "sent")) == 4


def test_printed_text_is_in_the_workers_output(worker):
    assert worker.log.count("printed by the corpus") == 2


def test_atexit_functions_run(worker, way):
    assert worker.results("exits", way) == ["True"]
