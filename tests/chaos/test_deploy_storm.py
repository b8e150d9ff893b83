"""In the middle of a storm, today's code with every feature replaces the first release."""

import pytest

from tests.chaos.feature_storm import FeatureStorm
from tests.chaos.test_storm import SEED
from tests.upgrades.test_first_release import release  # noqa: F401

pytestmark = [
    pytest.mark.chaos,
    pytest.mark.on("sqlite", "postgres", "rabbitmq", "redis", "kafka"),
]


class DeployStorm(FeatureStorm):
    """Starts on the release. After one round of faults, today's code replaces whatever ends."""

    def __init__(self, site, seed, source, **load):
        super().__init__(site, seed, **load)
        self._source, self._injected = source, 0

    @property
    def _is_deployed(self):
        return self._injected >= len(self.faults)

    @property
    def _load(self):
        return super()._load if self._is_deployed else "tests.chaos.release_load"

    @property
    def _env(self):
        return super()._env | ({} if self._is_deployed else {"PYTHONPATH": str(self._source)})

    def _inject(self, fault):
        super()._inject(fault)
        self._injected += 1


def test_a_deploy_from_the_first_release_does_no_harm(site, release):  # noqa: F811
    storm = DeployStorm(site, SEED, release)
    assert storm.run(messages=5_000, faults=3 * len(storm.faults)) == {}


@pytest.mark.million
@pytest.mark.timeout(3 * 3_600)
def test_a_million_messages_come_through_300_faults(site, release, backend):  # noqa: F811
    # Kafka's rounds are slower, so fewer and larger ones keep its run to about an hour too.
    plain = 1_000 if backend == "kafka" else 300
    storm = DeployStorm(site, SEED, release, burst=100, plain_per_round=plain)
    assert storm.run(messages=1_000_000, faults=300) == {}
