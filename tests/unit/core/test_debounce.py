"""One debounced key, on a model broker that reorders and duplicates, with workers that crash."""

import random
from dataclasses import dataclass, replace

import pytest

from postroad.core import debounce
from postroad.core.debounce import Arrival, KeyState, SendClock
from postroad.core.envelope import Envelope
from postroad.core.results.record import Claim
from postroad.core.schedule import tick_id

LEASE = 3.0


@dataclass(eq=False)
class Copy:
    """A message in the broker. It can be fetched from `ready_at` on."""

    stamp: tuple[int, str]
    in_transaction: bool
    ready_at: float
    crashes: int = 0


class World:
    def __init__(self, seconds, seed=0):
        self.random = random.Random(seed)
        self.state = KeyState(queue="shop.work", debounce=seconds)
        self.now = 1.0
        self.broker = []
        self.running = None
        self.owners = 0
        self.committed_at, self.first_arrival = {}, {}
        self.starts, self.successes = [], []

    def send(self, commit_after=0.0):
        self.now += 0.001
        stamp = round(self.now * 1e6), "id"
        self.committed_at[stamp] = self.now + commit_after
        self.broker.append(Copy(stamp, commit_after > 0, self.now + commit_after))

    def wait(self, seconds):
        self.now += seconds
        if self.running:
            self.state = debounce.renew(self.running[1], LEASE, self.state, self.now)

    def ready(self):
        return [copy for copy in self.broker if copy.ready_at <= self.now]

    def receive(self, copies, *, then_crash=False):
        """Do as the gate does."""
        self.now += 0.001
        arrivals = []
        for copy in copies:
            self.owners += 1
            claim = Claim(str(self.owners), 0, LEASE, copy.crashes)
            arrivals.append(Arrival(copy.stamp, copy.in_transaction, claim))
            self.first_arrival.setdefault(copy.stamp, self.now)
        self.state = state = debounce.arrive(arrivals, self.state, self.now)
        for copy, arrival in zip(copies, arrivals, strict=True):
            if then_crash:
                self.redeliver(copy)
            elif state.claim and state.claim.owner == arrival.claim.owner:
                assert self.running is None, "the key runs twice at once"
                self.broker.remove(copy)
                self.running = copy, arrival.claim.owner
                self.starts.append((copy, self.now))
            elif debounce.is_replaced(arrival, state):
                self.broker.remove(copy)
            else:
                copy.ready_at = self.now + debounce.wait_of(state, self.now)

    def redeliver(self, copy):
        """Only the count of a message that has one copy says anything about its earlier owner."""
        copy.ready_at = self.now + self.random.choice([0, LEASE])
        copy.crashes += copy.stamp[0] % 2_000 == 0

    def duplicate(self, copy):
        if copy.stamp[0] % 2_000:
            self.broker.append(replace(copy, ready_at=self.now + self.random.uniform(0, 5)))

    def end_run(self, how):
        (copy, owner), self.running = self.running, None
        if how == "crash":
            self.redeliver(copy)
        else:
            self.state = debounce.release(owner, self.state, self.now)
            copy.ready_at = self.now + self.random.uniform(0, 3)
        if how == "succeed":
            self.successes.append(self.starts[-1])
        else:
            self.broker.append(copy)

    def random_step(self):
        choose, ready = self.random.choice, self.ready()
        match choose(["send", "send", "commit late", "wait", "receive", "receive", "copy", "end"]):
            case "send":
                self.send()
            case "commit late":
                self.send(self.random.uniform(0.1, 5))
            case "wait":
                self.wait(self.random.uniform(0, 1))
            case "receive" if ready:
                copies = self.random.sample(ready, self.random.randint(1, min(len(ready), 3)))
                self.receive(copies, then_crash=self.random.random() < 0.15)
            case "copy" if ready:
                self.duplicate(choose(ready))
            case "end" if self.running:
                self.end_run(choose(["succeed", "succeed", "fail", "crash"]))

    def settle(self):
        for _ in range(2_000):
            if self.running:
                self.end_run("succeed")
            elif ready := self.ready():
                self.receive([self.random.choice(ready)])
            elif self.broker:
                self.wait(min(copy.ready_at for copy in self.broker) - self.now + 1e-6)
            else:
                return
        pytest.fail("the queue never became empty")


@pytest.mark.parametrize("remembered", [2, 1_000])
@pytest.mark.parametrize("seconds", [0, 0.5])
def test_the_last_send_runs_and_no_payload_that_was_replaced(monkeypatch, seconds, remembered):
    monkeypatch.setattr(debounce, "_MAX_REPLACED", remembered)
    for seed in range(150):
        world = World(seconds, seed)
        world.send()
        for _ in range(world.random.randint(5, 80)):
            world.random_step()
        world.settle()

        assert max(world.committed_at) in [copy.stamp for copy, _ in world.successes], seed
        assert max(world.committed_at.values()) <= max(at for _, at in world.successes), seed
        for index, (newer, started_at) in enumerate(world.starts):
            for older, _ in world.starts[index:]:
                may_be_forgotten = older.in_transaction and remembered == 2
                if older.stamp < newer.stamp and not may_be_forgotten:
                    assert world.first_arrival[older.stamp] > started_at, seed


def test_a_key_runs_once_it_has_been_quiet_and_not_before():
    world = World(5)
    for _ in range(3):
        world.wait(4)
        world.send()
        world.receive(world.ready())
    last_arrival = world.now
    world.settle()
    [(copy, at)] = world.starts
    assert copy.stamp == max(world.committed_at)
    assert at == pytest.approx(last_arrival + 5, abs=0.1)


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_key_that_is_never_quiet_runs_by_ten_times_its_debounce(is_purged):
    world = World(1)
    world.send()
    world.receive(world.ready())
    began_at = world.now
    if is_purged:
        world.broker.clear()
    while not world.starts and world.now < began_at + 20:
        world.wait(0.1)
        world.send()
        world.receive(world.ready())
    assert [at - began_at for _, at in world.starts] == [pytest.approx(10.1, abs=0.11)]


def test_a_message_that_has_expired_replaces_no_late_commit():
    world = World(1)
    world.send(commit_after=5)
    world.send()
    world.receive(world.ready())
    world.state = debounce.expire(world.broker.pop().stamp, world.state, world.now)
    world.settle()
    assert [copy.in_transaction for copy, _ in world.successes] == [True]


def stamp_of(message_id, published_at, headers=None):
    envelope = Envelope(message_id, "work", None, "", None, published_at, b"{}", headers)
    return debounce.arrival_of(envelope, Claim("", 0, LEASE, 0)).stamp


def test_sends_keep_their_order_when_the_clock_stands_still_or_goes_back():
    clock = SendClock()
    sends = ("c", 5), ("b", 5), ("a", 4)
    first, second, third = (stamp_of(name, at, clock.header(at)) for name, at in sends)
    assert first < second < third


def test_a_tick_that_is_sent_again_is_no_later_than_before():
    assert stamp_of(tick_id("shop.work", 60), 61) == stamp_of(tick_id("shop.work", 60), 99)
