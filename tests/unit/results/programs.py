"""Random workflows: the app that runs them, and a simple model of what they must return.

A program is a list of instructions. Its workflow returns a list of all that it has seen. Each step
gets that list so far as an argument, so a run that sees something else fails as not deterministic.
"""

import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass

from postroad import App, Reject, TaskFailed, current, event, results, sleep, wait_for
from postroad.core.results.record import SEND_HEADER
from tests.unit.results.fake_servers import LEASE

KEEP = 200_000
LONG_DELAY = 2_000

app = App("model")
OPTIONS = {"lease": LEASE, "attempts": 1_000, "keep_result": KEEP, "max_backoff": 2}


@event("model.approved")
@dataclass
class Approved:
    number: int


@event("model.never")
@dataclass
class Never:
    number: int


@event("model.noted")
@dataclass
class Noted:
    seen: list[str]


class Calls:
    """What the tasks share in one history."""

    numbers = itertools.count()
    redriven = frozenset()


def act(kind):
    """The value has the number of the call, so two calls never return the same."""
    message = current()
    is_rerun = message._delivery.envelope.headers[SEND_HEADER] != message.id
    if kind == "flaky" and message.attempt == 1:
        raise OSError("not yet")
    if kind == "bad" or (kind == "outage" and not is_rerun and message.id not in Calls.redriven):
        raise Reject(kind)
    return f"{kind}#{next(Calls.numbers)}"


@app.task("task", **OPTIONS)
def task(kind: str, seen: list[str]) -> str:
    return act(kind)


@app.task("once_task", once="key", once_for=KEEP, **OPTIONS)
def once_task(kind: str, key: int) -> str:
    return act(kind)


@app.workflow("flow", **OPTIONS)
def flow(program: str, seen: list[str]) -> list[str]:
    return interpret(json.loads(program))


@app.workflow("once_flow", once="program", once_for=KEEP, **OPTIONS)
def once_flow(program: str) -> list[str]:
    return interpret(json.loads(program))


def interpret(program):
    seen = []
    for instruction, argument in program:
        try:
            seen += perform(instruction, argument, seen)
        except TaskFailed as error:
            if instruction == "try":
                seen.append(error.status.state)
                continue
            if error.status.state == "cancelled":
                task.enqueue("ok", [*seen, "compensating"]).result()
            raise
        except TimeoutError:
            seen.append("timeout")
    return seen


def perform(instruction, argument, seen):
    match instruction:
        case "wait" | "try":
            return [str(each) for each in results([send(step, seen) for step in argument])]
        case "forget":
            send(argument, seen)
        case "finally":
            value = None
            try:
                value = send(argument, seen).result()
            finally:
                task.enqueue("ok", [*seen, str(value)])
            return [str(value)]
        case "swallow":
            with suppress(BaseException):
                sleep(1)
            task.enqueue("ok", seen)
        case "late":
            return [task.using(delay=LONG_DELAY).enqueue("ok", seen).result(timeout=argument)]
        case "sleep":
            sleep(argument)
        case "signal":
            return [f"signal#{wait_for(Approved).number}"]
        case "no signal":
            wait_for(Never, timeout=argument)
    return []


def send(step, seen):
    match step:
        case ["flow", program]:
            return flow.enqueue(json.dumps(program), seen)
        case ["once flow", program]:
            return once_flow.enqueue(json.dumps(program))
        case ["once", key]:
            return once_task.enqueue("ok", key)
        case ["event", _]:
            return app.publish(Noted(seen))
        case ["task", kind]:
            return task.enqueue(kind, seen)


SHARED_PROGRAM = [["wait", [["task", "ok"]]], ["sleep", 1]]


def random_program(random, depth=0, may_fail=True, has_signals=False):
    """With `may_fail`, it has failures that it does not catch, and that a redrive mends."""

    def step(*kinds):
        choice = random.random()
        if choice < 0.2 and depth < 2:
            return ["flow", random_program(random, depth + 1, "outage" in kinds)]
        if choice < 0.45:
            return random.choice([["once", 1], ["once flow", SHARED_PROGRAM], ["event", None]])
        return ["task", random.choice(["ok", "ok", "flaky", *kinds])]

    def steps(*kinds):
        return [step(*kinds) for _ in range(random.randint(1, 3))]

    makers = {
        "wait": lambda: steps("outage") if may_fail else steps(),
        "try": lambda: steps("bad"),
        "forget": step,
        "finally": step,
        "swallow": lambda: None,
        "late": lambda: random.choice([0, 5]),
        "sleep": lambda: random.choice([0, 5]),
        "no signal": lambda: random.choice([0, 5]),
        "signal": lambda: None,
    }
    weights = [6, 3, 1, 1, 1, 1, 1, 1, 3 * has_signals]
    chosen = random.choices(list(makers), weights, k=random.randint(1, 4 - depth))
    return [[instruction, makers[instruction]()] for instruction in chosen]


def expected(program):
    """The model: what the program returns if nobody cancels it, without the numbers of calls."""
    seen = []
    for instruction, argument in program:
        if instruction in ("wait", "try", "finally"):
            steps = [argument] if instruction == "finally" else argument
            seen += ["dead"] if ["task", "bad"] in steps else map(expected_of_step, steps)
        elif instruction in ("late", "no signal"):
            seen.append("timeout")
        elif instruction == "signal":
            seen.append("signal")
    return seen


def expected_of_step(step):
    kind, argument = step
    if kind in ("flow", "once flow"):
        return str(expected(argument))
    return {"task": argument, "once": "ok", "event": "None"}[kind]


def without_numbers(seen):
    return [re.sub("#[0-9]+", "", each) for each in seen]
