import pytest

from postroad.demo import checks
from postroad.demo.fakes import Effect
from postroad.demo.shop import AddressChanged, OrderCreated
from tests.support.processes import POSTROAD
from tests.support.waiting import until


@pytest.mark.heavy
def test_the_demo_needs_no_set_up_and_leaves_no_file(cli_process, tmp_path):
    done = cli_process("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.on("sqlite")
@pytest.mark.heavy
def test_the_demo_fails_if_a_message_is_lost(site, rig):
    demo = site.spawn([*POSTROAD, "demo", "--broker", rig.url])
    until(lambda: "mail server goes down" in demo.log)
    lose = "DELETE FROM postroad_messages WHERE queue LIKE 'demo-billing.%' RETURNING 1"
    assert rig.query(lose)
    assert demo.wait() == 1
    assert "FAILED   Cards charged" in demo.log


@pytest.mark.parametrize(
    ("labels", "passed"),
    [("abc", True), ("ababc", True), ("acb", False), ("abcb", False), ("ab", False)],
)
def test_the_tally_notices_addresses_out_of_order(labels, passed):
    effects = [Effect("label", 1, label, 0, 0) for label in labels]
    moves = [AddressChanged(1, "b"), AddressChanged(1, "c")]
    assert checks.check_address_order(OrderCreated(1, 5, "a"), moves, effects).passed == passed


@pytest.mark.parametrize(
    ("outcomes", "refunded", "passed"),
    [
        (["booked", "refunded"], [20], True),
        (["booked", None], [20], False),
        (["booked", "refunded"], [], False),
        (["booked", "refunded"], [20, 20], False),
        (["booked", "refunded"], [5, 20], False),
    ],
)
def test_the_tally_notices_a_stranded_workflow_or_a_wrong_refund(outcomes, refunded, passed):
    by_order = dict(zip((5, 20), outcomes, strict=True))
    assert checks.check_checkouts(by_order, [(n, 1) for n in refunded]).passed == passed
