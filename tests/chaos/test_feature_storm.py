import pytest

from tests.chaos.feature_storm import BrokenStorm, FeatureStorm
from tests.chaos.test_storm import SEED

pytestmark = pytest.mark.chaos


@pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis", "kafka")
def test_a_storm_with_every_feature_does_no_harm(site):
    storm = FeatureStorm(site, SEED)
    assert storm.run(messages=5_000, faults=4 * len(storm.faults)) == {}


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("defect", "violations"),
    [
        ("ack_before_storing", {"without a result"}),
        ("ignore_recorded_ends", {"ran after its end", "result changed"}),
        ("clear_follow_ups_first", {"stranded"}),
    ],
)
def test_the_checker_notices_a_broken_guarantee(site, defect, violations):
    assert BrokenStorm(site, SEED, defect).run(messages=600, faults=5).keys() >= violations
