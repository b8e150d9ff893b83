import os

import pytest

from tests.chaos import checker
from tests.chaos.storm import Storm

SEED = int(os.environ.get("POSTROAD_TEST_SEED", 1))

on_real_brokers = pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis")


@on_real_brokers
@pytest.mark.chaos
@pytest.mark.timeout(1_800)
def test_a_long_storm_does_no_harm(site):
    assert Storm(site, SEED).run(messages=100_000, faults=56) == {}


@pytest.mark.on("kafka")
@pytest.mark.chaos
@pytest.mark.timeout(1_800)
def test_a_storm_on_kafka_does_no_harm(site):
    """It is half as long as the others, because `make chaos` also has Kafka's cluster tests."""
    assert Storm(site, SEED).run(messages=50_000, faults=28) == {}


@on_real_brokers
@pytest.mark.heavy
def test_each_fault_once_does_no_harm(site):
    storm = Storm(site, SEED)
    assert storm.run(messages=2_000, faults=len(storm.faults)) == {}


@pytest.mark.on("sqlite")
@pytest.mark.heavy
def test_acking_first_loses_and_opting_out_of_order_reorders(site):
    storm = Storm(site, SEED, ack="before", ordered=False)
    storm.faults = [storm.kill_worker]
    assert storm.run(messages=2_000, faults=8).keys() == {"lost", "out of order"}


def test_the_checker_notices_wrong_effects():
    entries = [["done", n, None] for n in (1, 2, 3)]
    assert checker.violations(entries, orders=[1, 2], payments=[1, 1, 3]) == {
        "lost": [2],
        "out of order": [],
        "repeated": [1],
        "never committed": [3],
    }
