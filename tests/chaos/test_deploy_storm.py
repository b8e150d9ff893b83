"""The first release is replaced by today's code in the middle of a storm."""

import pytest

from tests.chaos.storm import Storm
from tests.chaos.test_storm import SEED
from tests.upgrades.test_first_release import release  # noqa: F401

pytestmark = pytest.mark.chaos


class DeployStorm(Storm):
    """Starts on the release. After one round of faults, today's code replaces whatever ends."""

    def __init__(self, site, seed, source):
        super().__init__(site, seed)
        self.faults.append(self.stop_worker)
        self._source, self._injected = source, 0

    @property
    def _is_deployed(self):
        return self._injected >= len(self.faults)

    @property
    def _load(self):
        return "tests.chaos.load" if self._is_deployed else "tests.chaos.release_load"

    @property
    def _env(self):
        return super()._env | ({} if self._is_deployed else {"PYTHONPATH": str(self._source)})

    def _inject(self, fault):
        fault()
        self._injected += 1


@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_deploy_from_the_first_release_does_no_harm(site, release):  # noqa: F811
    storm = DeployStorm(site, SEED, release)
    assert storm.run(messages=5_000, faults=3 * len(storm.faults)) == {}
