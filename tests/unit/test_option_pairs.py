"""Each pair of options is refused with its reason, or works although a worker is killed."""

import re
from itertools import combinations

import pytest

from postroad.core.errors import ConfigError
from postroad.core.options import _REQUIRES, CONFLICTS, SubscriptionOptions, TaskOptions
from tests.support.scenario import Changed, Scenario
from tests.support.waiting import SHORT_LEASE, until

EXAMPLES = {
    "ack": "before",
    "attempts": 2,
    "batch_size": 2,
    "batch_wait": 0.05,
    "breaker": [5, 1],
    "concurrency": 1,
    "cron": "0 0 29 2 *",
    "debounce": 0.05,
    "every": "3650d",
    "expires": "1h",
    "isolate": True,
    "keep_result": True,
    "key": "key",
    "lease": SHORT_LEASE + 1,
    "max_backoff": 0.1,
    "max_depth": 5,
    "min_backoff": 0.01,
    "once": True,
    "once_for": "1h",
    "ordered": False,
    "partitions": 2,
    "prefetch": 1,
    "prefetch_bytes": 1,
    "priority": "low",
    "rate": "100/s",
    "recover": True,
    "retry_on": ["ValueError"],
    "start": "earliest",
    "tenant": "key",
    "tenant_concurrency": 1,
    "tenant_rate": "100/s",
    "timeout": "1m",
    "timezone": "Europe/Paris",
    "when_full": "block",
}
# The other pairs involve only options that `tests/contract/` combines.
CHECKED = {
    "keep_result",
    "retry_on",
    "expires",
    "debounce",
    "every",
    "priority",
    "tenant",
    "tenant_concurrency",
    "tenant_rate",
}


def options_of(pair):
    names = {*pair, *(_REQUIRES[name] for name in pair if name in _REQUIRES)}
    return {"lease": SHORT_LEASE} | {name: EXAMPLES[name] for name in names}


def reason_against(pair):
    given = options_of(pair).keys()
    return next((reason for both, reason in CONFLICTS.items() if given >= set(both)), None)


PAIRS = [
    pair
    for pair in combinations(sorted(TaskOptions.__annotations__), 2)
    if CHECKED & set(pair) or reason_against(pair)
]
BATCH_PAIRS = [
    ("batch_size", name) for name in SubscriptionOptions.__annotations__ if name != "batch_size"
]


def test_a_pair_in_the_table_is_refused_with_its_reason(tmp_path):
    assert set(map(frozenset, CONFLICTS)) <= set(map(frozenset, PAIRS + BATCH_PAIRS))
    for pair in filter(reason_against, PAIRS):
        with pytest.raises(ConfigError, match=re.escape(reason_against(pair))):
            Scenario(tmp_path, **options_of(pair))
    for pair in filter(reason_against, BATCH_PAIRS):
        with pytest.raises(ConfigError, match=re.escape(reason_against(pair))):
            Scenario(tmp_path, groups={"rows": options_of(pair)})


@pytest.mark.on("sqlite")
def test_every_other_pair_survives_a_kill_and_a_failed_attempt(site):
    tasks = {"-".join(pair): options_of(pair) for pair in PAIRS if not reason_against(pair)}
    at_most_once = {name for name, options in tasks.items() if "ack" in options}
    site.deploy(tasks=tasks, kind="async")
    with site.app.batch():
        receipts = {
            name: task.enqueue(1, "a", ["wait:go", "fail:1"]) for name, task in site.tasks.items()
        }
    worker = site.worker()
    until(lambda: {run.name for run in site.runs()} == tasks.keys())
    worker.kill()
    site.open("go")

    site.burst()
    assert sorted(run.name for run in site.runs(ok=True)) == sorted(tasks.keys() - at_most_once)
    assert {run.attempt for run in site.runs(ok=True)} == {2}
    assert all(len(site.runs(name=name)) == 1 for name in at_most_once)
    kept = [receipts[name] for name, options in tasks.items() if "keep_result" in options]
    assert {receipt.status().state for receipt in kept} == {"done"}


@pytest.mark.on("sqlite")
def test_every_other_pair_with_batches_survives_a_kill_and_a_failed_attempt(site):
    groups = {pair[1]: options_of(pair) for pair in BATCH_PAIRS if not reason_against(pair)}
    queues = {f"shop.{name}" for name in groups}
    site.deploy(groups=groups, kind="async")
    with site.app.batch():
        site.app.publish(Changed(1, "a", ["wait:go", "fail:1"]))
        site.app.publish(Changed(2, "b", ["wait:go"]))
    worker = site.worker()
    until(lambda: {run.queue for run in site.runs()} == queues)
    worker.kill()
    site.open("go")

    site.burst()
    done = {(run.queue, *run.n, run.attempt) for run in site.runs(ok=True)}
    assert done == {(queue, n, attempt) for queue in queues for n, attempt in [(1, 2), (2, 1)]}
