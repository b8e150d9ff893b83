"""What `@app.headers` adds reaches the handler, whichever way the message takes."""

import pytest

from tests.support import ledger
from tests.support.scenario import Changed
from tests.support.waiting import until

_AWKWARD = {
    "Locale": "pt-BR",
    "locale": "",
    "quote \"'\\ é": "nul \0, line \r\n, \uffff, 🐎, <b>%s ${x}",
    # Postroad and the brokers use these names too.
    "traceparent": "mine",
    "notbefore": "99999999999999",
    "postroad-attempt": "7",
    "x-death": " 1 ",
    **{f"h{n}": str(n) for n in range(20)},  # SQS allows a message only 10 attributes.
}
_SIZE = sum(len((name + value).encode()) for name, value in _AWKWARD.items())
HEADERS = _AWKWARD | {"pad": "x" * (8_192 - _SIZE - len("pad"))}


def test_they_survive_retries_dead_letters_the_outbox_blobs_and_replay(site, tmp_path):
    site.use_store(transactional=True)
    options = {"groups": {"a": {}}, "attempts": 2, "blobs": str(tmp_path / "blobs")}
    site.deploy(headers=HEADERS, **options)
    site.work.enqueue(1, script=["snooze:0.05", "fail:1"])
    site.work.enqueue(2, script=["fail_until:mended"])
    site.work.using(delay=0.05).enqueue(3, pad="x" * 300_000)
    with ledger.connect(site.database) as db, site.app.transaction(db):
        site.work.enqueue(4)
    site.app.publish(Changed(5, "k", ["fail:1"]))
    site.deploy(**options)  # The worker adds none of its own.
    site.worker()
    site.wait_done([1, 3, 4, 5])
    until(site.dead)
    site.open("mended")
    site.json("dead", "redrive", "shop.work", "--all")
    site.wait_done([2])
    if site.rig.features.replay:
        site.json("replay", "shop.a", "--since", "earliest")
        until(lambda: site.done(n=5) == [5, 5])
    assert {run.attempt for run in site.runs(n=1)} == {1, 2}
    assert [run.n for run in site.runs() if run.headers != HEADERS] == []


@pytest.mark.on("sqlite")
def test_they_reach_children_schedules_and_every_run_and_step_of_a_workflow(site):
    site.deploy(headers=HEADERS, isolate=True, flow={})
    site.flow.enqueue(1, ["step", "step"])
    site.work.schedule("acme", every="1s").save(9)
    site.deploy(isolate=True, flow={})
    site.worker()
    site.wait_done([1, 2, 9])
    assert len(site.records("flow")) > 1
    assert all(each["headers"] == HEADERS for each in site.records("flow") + site.records("start"))
