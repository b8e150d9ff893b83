import json
import re
import signal
import time

import pytest

from postroad.core.durations import _to_moment
from tests.support.processes import POSTROAD
from tests.support.waiting import until

NASTY = "[red]\x1b[2J\x9b31m\u202e</b>"


def test_the_version_is_shown(cli):
    assert re.fullmatch(r"postroad \d+\.\d+\.\d+\n", cli("--version").stdout)


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("queues --broker localhost:5672", "does not start with a scheme"),
        ("queues --broker sqlite:///no/such/folder.db", "Check the URL"),
        ("queues --broker amqp://me:hush@hush@127.0.0.1:1", "percent-encode"),
        ("enqueue work {}", "<app>.<task>"),
        ("enqueue shop.work {} --file x", "Give one of them"),
        ("enqueue shop.work --file missing.json", "Cannot read missing.json"),
        ("publish a..b {}", "cannot name an event"),
        ("purge shop.wrok --yes", "Did you mean 'shop.work'"),
        ("dead redrive shop.work", "or else --all"),
        ("dead purge shop.work --all --error x", "or else --all"),
        ("dead purge shop.work --all --key 7", "or else --all"),
        ("peek shop.work --limit 0", "a whole number of 1 or more"),
        ("status shop.wrok 7", "Did you mean 'shop.work'"),
        ("replay shop.work --since 30d", "is a task's queue"),
        ("replay shop.work --since 01/02/2026", "is not a moment"),
        ("replay shop.work --since 1d --until 2d", "is not before"),
        ("worker shop:app --grace soon", "is not a duration"),
    ],
)
def test_a_mistake_gets_its_remedy_and_no_traceback(cli, cli_process, command, told):
    cli("enqueue", "shop.work", "{}")
    done = cli_process(*command.split())
    assert done.returncode == 2
    assert told in done.stderr
    assert "Traceback" not in done.stderr
    assert "hush" not in done.stderr


def test_a_file_that_is_no_database_is_left_alone(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("dear diary " * 100)
    done = cli("queues", "--broker", "sqlite:///notes.txt")
    assert "is not a sound SQLite database" in done.stderr
    assert (tmp_path / "notes.txt").read_text() == "dear diary " * 100


def test_a_send_that_no_one_will_hear_says_so(cli, cli_process):
    assert "is a new queue" in cli("enqueue", "shop.work", "{}").stderr
    assert cli_process("enqueue", "shop.work", "{}").stderr == ""
    assert "No queue subscribes to order.created" in cli("publish", "order.created", "{}").stderr


@pytest.mark.parametrize("command", ["purge", "remove"])
def test_what_destroys_asks_first(cli, command):
    cli("enqueue", "shop.work", "{}")
    for answer in (b"", b"n\n"):
        done = cli(command, "shop.work", stdin=answer)
        assert (done.returncode, "1 message" in done.stderr, "--yes" in done.stderr) == (
            1,
            True,
            True,
        )
    assert json.loads(cli("queues", "--json").stdout)[0]["ready"] == 1
    assert cli(command, "shop.work", stdin=b"y\n").returncode == 0
    assert not any(queue["ready"] for queue in json.loads(cli("queues", "--json").stdout))


@pytest.mark.on("sqlite")
def test_deleting_dead_letters_asks_first_and_an_unknown_id_fails(site):
    site.work.enqueue(1, script=["reject:no"])
    site.burst()
    assert site.cli("dead", "purge", "shop.work", "--all").returncode == 1
    done = site.cli("dead", "redrive", "shop.work", "nope")
    assert (done.returncode, "no such dead letter: nope" in done.stderr) == (1, True)
    assert len(site.dead()) == 1
    assert site.cli("dead", "purge", "shop.work", "--all", stdin=b"y\n").returncode == 0
    assert site.dead() == []


@pytest.mark.on("sqlite")
def test_markup_and_terminal_escapes_stay_text(site):
    site.work.enqueue(1, script=[f"reject:{NASTY}"])
    outputs = [site.burst().log]
    outputs += [
        site.cli("dead", command, "shop.work", "--all").stdout for command in ("list", "show")
    ]
    outputs += [site.cli("dead", "list", "shop.work", "--json").stdout]
    for output in outputs:
        assert "[red]" in output
        assert not set(output) & set("\x1b\x9b\u202e")
    assert json.loads(outputs[-1])[0]["error"] == f"Reject: {NASTY}"


@pytest.mark.on("sqlite")
def test_queues_can_be_watched_and_named_by_an_app(site):
    command = ["queues", "--watch", "--json", "--app", "tests.support.scenario:app"]
    watcher = site.spawn([*POSTROAD, *command])
    until(lambda: '"name": "shop.work", "ready": 0' in watcher.log)
    site.work.enqueue(1)
    until(lambda: '"ready": 1' in watcher.log)
    watcher.send(signal.SIGINT)
    watcher.wait()
    assert "Traceback" not in watcher.log


def test_a_moment_is_a_date_a_time_or_an_age():
    assert _to_moment("--since", "2026-03-01T09:30Z") == _to_moment(
        "--since", "2026-03-01 10:30+01:00"
    )
    assert _to_moment("--since", "2026-03-01") == time.mktime((2026, 3, 1, 0, 0, 0, 0, 0, -1))
    assert time.localtime(_to_moment("--since", "9:30"))[3:5] == (9, 30)
    assert time.time() - _to_moment("--since", "30d") == pytest.approx(30 * 86_400, abs=60)
