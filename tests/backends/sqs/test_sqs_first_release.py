"""Events between today's code and the first release, which encode the attributes differently."""

import pytest

from tests.support.processes import POSTROAD, ROOT
from tests.upgrades.test_first_release import release  # noqa: F401

pytestmark = pytest.mark.on("sqs")

PUBLISHER = """
for n in range(3):
    app.publish(Changed(n, "k", ["fail:1"] if n == 0 else []), id=f"event-{n}")
"""


@pytest.mark.parametrize("older", ["publisher", "worker"])
def test_events_are_handled_in_order_across_releases(site, release, older):  # noqa: F811
    sources = dict.fromkeys(("publisher", "worker"), ROOT / "src") | {older: release}
    publisher, worker = ({"PYTHONPATH": str(source)} for source in sources.values())
    site.deploy(groups={"a": {}})
    assert site.script(PUBLISHER, publisher).wait() == 0
    site.spawn([*POSTROAD, "worker", "tests.support.scenario:app"], worker)
    site.wait_done(range(3))
    runs = site.runs(ok=True)
    assert [(run.n, run.key) for run in runs] == [(0, "k"), (1, "k"), (2, "k")]
    # The older worker takes them for another producer's, as docs/sqs.md says.
    assert {run.id == f"event-{run.n}" for run in runs} == {older == "publisher"}
