"""Results and workflows against a model, in seeded histories with crashes, duplicates and zombies.

MODEL_SEEDS=1000:9000 runs other seeds. A failing test prints every write of its history.
"""

import json
import os

import pytest

from postroad.core.results.record import step_names
from tests.unit.results import programs
from tests.unit.results.world import World

pytestmark = pytest.mark.usefixtures("no_old_apps")

FIRST, LAST = map(int, os.environ.get("MODEL_SEEDS", "0:160").split(":"))
BATCHES = [range(start, min(start + 40, LAST)) for start in range(FIRST, LAST, 40)]


def check(seed, is_disturbed):
    with World(seed, is_disturbed).running() as world:
        try:
            world.play()
            check_nothing_is_stranded(world)
            check_no_send_is_lost(world)
            if not is_disturbed:
                check_results(world)
            world.discard_dead_letters()
            check_nothing_is_left(world)
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            for write in world.checker.history:
                print(*write)
            raise


def records_of_returned_sends(world):
    """A send that never returned may stay waiting."""
    excused = {order.name for order in world.orders if order.has_failed_send}
    return [(name, world.record(name)) for name in world.store.rows() if name not in excused]


def check_nothing_is_stranded(world):
    assert world.broker.messages == []
    stranded = {name for name, each in records_of_returned_sends(world) if not each.has_ended}
    for name in world.store.rows():
        record = world.record(name)
        if workflow := record.workflow:
            assert not workflow.is_suspended, name
            if record.state == "dead":  # Its redrive would send these.
                steps = step_names(name, record.send, workflow.steps)
                stranded -= {steps[position] for position in workflow.unsent}
    assert stranded == set()


def check_no_send_is_lost(world):
    """Each send of a plain task runs, unless someone cancelled it afterwards."""
    for order in world.orders:
        if order.task is programs.task and not world.has_lost_messages:
            tokens = {send.token for send in world.checker.calls if send.name == order.name}
            assert len(tokens) >= sum(at > order.cancelled_at for at in order.sent_at), order.name


def check_results(world):
    for order in world.orders:
        record = world.record(order.name)
        if order.has_failed_send and record.started_at is None:
            continue
        assert record.state == "done", order.name
        value = json.loads(record.value.body)
        seen = value if isinstance(value, list) else [value]
        assert programs.without_numbers(seen) == order.expected
        signals = [int(each[7:]) for each in seen if each.startswith("signal#")]
        assert len(signals) == len(set(signals))
    records = (each for _, each in records_of_returned_sends(world))
    assert len({each.value.body for each in records if each.queue == "model.once_flow"}) <= 1
    assert world.checker.events == {envelope.id for envelope in world.broker.events}


def check_nothing_is_left(world):
    world.loop.now += programs.KEEP + 1
    assert records_of_returned_sends(world) == []


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: str(seeds.start))
def test_faults_change_no_result(seeds):
    for seed in seeds:
        check(seed, is_disturbed=False)


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: str(seeds.start))
def test_cancelling_purging_and_expiry_strand_nothing(seeds):
    for seed in seeds:
        check(seed, is_disturbed=True)
