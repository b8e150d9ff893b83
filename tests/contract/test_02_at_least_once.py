import os
import signal

import pytest

from tests.support.waiting import SHORT_LEASE, until


def test_each_message_is_handled_once_when_nothing_fails(site, kind):
    site.deploy(kind=kind)
    with site.app.batch():
        for n in range(500):
            site.work.enqueue(n)
    site.burst("--processes", "2")
    assert sorted(run.n for run in site.runs()) == list(range(500))
    assert not any(run.redelivered for run in site.runs())
    assert site.stats().ready == 0


@pytest.mark.smoke
def test_another_worker_finishes_what_a_killed_one_held(site, kind):
    site.deploy(kind=kind, lease=2)
    for n in range(15):
        site.work.enqueue(n, script=["wait:go"])
    doomed = site.worker()
    interrupted = {run.n for run in site.wait_started(10)}
    doomed.kill()
    site.open("go")
    site.worker()
    site.wait_done(range(15))
    again = [run for run in site.runs(ok=True) if run.n in interrupted]
    assert {(run.attempt, run.redelivered) for run in again} == {(1, True)}


@pytest.mark.long
def test_a_killed_process_with_default_settings_loses_nothing(site):
    site.work.enqueue(1, script=["wait:go"])
    site.worker()
    (run,) = site.wait_started()
    os.kill(run.pid, signal.SIGKILL)
    site.open("go")
    until(lambda: site.done() == [1])


def test_a_failing_message_is_tried_again_until_it_succeeds(site, kind):
    site.deploy(kind=kind)
    receipt = site.work.enqueue(1, script=["fail:2"])
    site.worker()
    site.wait_done([1])
    assert [(run.attempt, run.id) for run in site.runs()] == [(n, receipt.id) for n in (1, 2, 3)]


def test_a_message_out_of_attempts_is_kept_with_its_error(site, kind):
    site.deploy(kind=kind, attempts=3, recover=True)
    receipt = site.work.enqueue(1, script=["fail:99"])
    site.worker()
    (letter,) = until(site.dead)
    assert (letter["id"], letter["tid"], letter["attempts"]) == (receipt.id, receipt.tid, 3)
    assert letter["error"] == "ValueError: attempt 3 of 1 fails"
    assert letter["payload"] == {"n": 1, "script": ["fail:99"]}
    assert "scenario.py" in letter["traceback"]
    assert len(site.runs()) == 3
    assert [r["error"] for r in site.records("recover")] == ["ValueError('attempt 3 of 1 fails')"]


def test_the_original_stays_while_its_retry_or_dead_letter_is_refused(site, rig):
    site.deploy(lease=2)
    site.work.enqueue(1, script=["wait:go", "fail_until:fixed"])
    site.work.enqueue(2, script=["wait:go", "reject:no"])
    worker = site.worker("--grace", "0", shorten=["SETTLE_TIMEOUT"])
    site.wait_started(2)
    with rig.refusing_writes():
        site.open("go")
        until(lambda: {run.n for run in site.runs() if run.ended} == {1, 2})
        worker.stop()
    site.open("fixed")
    site.worker()
    site.wait_done([1])
    assert {letter["payload"]["n"] for letter in until(site.dead)} == {2}


def test_ack_before_never_repeats_and_so_may_lose(site):
    site.deploy(ack="before", lease=SHORT_LEASE)
    site.work.enqueue(1, script=["wait:go"])
    doomed = site.worker()
    site.wait_started()
    doomed.kill()
    site.open("go")
    site.work.enqueue(2)
    site.work.enqueue(3, script=["fail:1"])
    site.burst()
    assert sorted(run.n for run in site.runs()) == [1, 2, 3]
    assert site.done() == [2]
    assert [letter["payload"]["n"] for letter in site.dead()] == [3]


@pytest.mark.needs(remote=True)
def test_nothing_is_lost_when_the_broker_is_killed_under_load(site, rig):
    site.deploy(kind="async", key="key", lease=3, send_timeout=90)
    site.worker("--processes", "2")
    sender = site.script("""
for n in range(600):
    scenario.work.enqueue(n, key=str(n % 20), script=["sleep:0.01"])
    time.sleep(0.002)
""")
    until(lambda: len(site.done()) >= 100)
    with rig.crashed():
        pass
    assert sender.wait() == 0
    site.wait_done(range(600))
    assert site.dead() == []
    site.assert_none_finished_early(keys=map(str, range(20)))
