import base64

import pytest

from tests.support.waiting import SHORT_LEASE, until


def test_an_invalid_body_is_parked_at_once_with_its_bytes_intact(site):
    site.deploy(recover=True)
    garbage = b"\xff\x00not json"
    bodies = [garbage, b'{"n": "not-a-number"}', b"", b"[1]", b'{"x":' + b"[" * 100_000]
    ids = [site.send_raw(body) for body in bodies]
    site.work.enqueue(1)
    site.burst()
    letters = {letter["id"]: letter for letter in site.dead()}
    assert sorted(letters) == sorted(ids)
    assert {letter["attempts"] for letter in letters.values()} == {1}
    assert base64.b64decode(letters[ids[0]]["body_base64"]) == garbage
    assert letters[ids[1]]["payload"] == {"n": "not-a-number"}
    assert "$.n" in letters[ids[1]]["error"]
    assert [run.n for run in site.runs()] == [1]
    assert len(site.records("recover")) == len(bodies)


@pytest.mark.parametrize(
    ("kind", "step", "options"),
    [
        ("sync", "die:0", {}),
        pytest.param("async", "oom", {}, marks=pytest.mark.smoke),
        ("sync", "segfault", {"key": "key"}),
    ],
    ids=["exit", "out-of-memory", "segfault-keyed"],
)
def test_a_message_that_kills_its_worker_is_parked_alone(site, kind, step, options):
    site.deploy(kind=kind, lease=SHORT_LEASE, recover=True, **options)
    with site.app.batch():
        for n in range(21):
            script = ["sleep:0.05", step] if n == 3 else ["sleep:0.2"]
            site.work.enqueue(n, key=f"k{n % 10}", script=script)
    site.burst()
    (letter,) = site.dead()
    assert letter["payload"]["n"] == 3
    assert letter["error"].startswith("WorkerKilled")
    assert len(site.runs(n=3)) <= 5
    assert set(site.done()) == set(range(21)) - {3}
    assert len(site.records("recover")) == 1


def test_an_innocent_suspect_keeps_its_attempts_and_its_errors(site):
    site.deploy(attempts=2)
    site.work.enqueue(1, script=["wait:go", "fail:9"])
    for crashes in (1, 2):
        worker = site.worker(lease=2)
        site.wait_started(crashes)
        worker.kill()
    site.open("go")
    worker = site.worker()
    (letter,) = until(site.dead)
    assert letter["error"] == "ValueError: attempt 2 of 1 fails"
    assert [run.attempt for run in site.runs()] == [1, 1, 1, 2]
    assert site.runs()[2].pid not in worker.consumers


def test_any_exception_is_a_failed_attempt_and_the_worker_lives(site, kind):
    site.deploy(kind=kind, attempts=2)
    for n, error in enumerate(["cancelled", "exit", "interrupt", "unprintable", "garbled"]):
        site.work.enqueue(n, script=[f"raise:{error}"])
    worker = site.worker()
    until(lambda: site.stats().dead == 5)
    assert {letter["error"] for letter in site.dead()} == {
        "CancelledError",
        "SystemExit",
        "KeyboardInterrupt",
        "Unprintable: <its text cannot be shown>",
        r"ValueError: nul \x00 and surrogate \udc80",
    }
    assert len(site.runs()) == 10
    assert len(worker.consumers) == 1


def test_reject_parks_a_message_at_once(site):
    site.work.enqueue(1, script=["reject:no such card"])
    site.burst()
    assert [(d["error"], d["attempts"]) for d in site.dead()] == [("Reject: no such card", 1)]
