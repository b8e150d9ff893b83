"""`batch_size`. With a `batch_wait` of an hour, only a full batch runs, except under `--burst`."""

from tests.support.scenario import Changed
from tests.support.waiting import until


def deploy(site, size, **options):
    site.deploy(groups={"rows": {"batch_size": size, "batch_wait": "1h", "lease": 2} | options})


def publish(site, count, keys, scripts):
    with site.app.batch():
        for n in range(count):
            site.app.publish(Changed(n, f"k{n % keys}", scripts.get(n, [])))


def handled(site):
    return [n for batch in site.done() for n in batch]


def test_keys_stay_in_order_through_a_kill_and_only_culprits_spend_attempts(site):
    deploy(site, 4, attempts=2)
    publish(site, 12, 4, {0: ["wait:go"], 5: ["fail:1"], 6: ["fail:9"]})
    worker = site.worker()
    [first] = site.wait_started()
    assert sorted(first.n) == [0, 1, 2, 3]
    worker.kill()
    site.open("go")

    site.burst()
    assert [(each["payload"]["n"], each["attempts"]) for each in site.dead("shop.rows")] == [(6, 2)]
    assert {tuple(run.n) for run in site.runs() if run.attempt > 1} == {(5,), (6,)}
    for key in range(4):
        own = [n for n in dict.fromkeys(handled(site)) if n % 4 == key]
        assert own == [n for n in range(key, 12, 4) if n != 6]
    assert all(len({n % 4 for n in run.n}) == len(run.n) for run in site.runs())


def test_an_event_that_kills_its_worker_is_parked_alone(site):
    deploy(site, 6, attempts=1, lease=1, ordered=False)
    publish(site, 6, 6, {3: ["oom"]})
    worker = site.worker()
    site.wait_started()
    worker.kill()
    deploy(site, 6, attempts=1, lease=1, ordered=False, batch_wait=0.2)
    site.worker()
    [letter] = until(lambda: site.dead("shop.rows"))
    until(lambda: set(handled(site)) == {0, 1, 2, 4, 5})
    assert (letter["payload"]["n"], letter["error"][:12]) == (3, "WorkerKilled")
    assert len(site.runs()[0].n) == 6
    assert len(site.dead("shop.rows")) == 1
