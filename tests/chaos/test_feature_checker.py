"""The checker of the feature storm, on journals that are made up."""

import pytest

from tests.chaos import feature_checker


def kept(n, **details):
    return [["kept", n, details], ["accepted", n, None]]


def start(n, value, **details):
    return ["start", n, {"value": value, "id": "first", "at": 100} | details]


def done(n, value):
    return ["done", n, {"value": value}]


def call(n, value, **details):
    return [start(n, value, **details), done(n, value)]


def status(n, state, value=None):
    return ["status", n, {"state": state, "value": value}]


def three_at_once(limit):
    starts = [start(n, n, tenant="acme", limit=limit) for n in (1, 2, 3)]
    return [*starts, *(done(n, n) for n in (1, 2, 3))]


RAN = [*kept(1), *call(1, "a")]
ENDED = [*RAN, status(1, "done", "a")]
WORKFLOW = [*kept(1, steps=[2]), *call(1, "a"), status(1, "done", "a")]
REPLACED = [*kept(1, debounced="k"), status(1, "replaced")]

HARMLESS = {
    "a repeat before the end": [*RAN, *call(1, "b"), status(1, "done", "b")],
    "a cancel": [*kept(1), ["cancelling", 1, None], status(1, "cancelled")],
    "a start at a thaw": [*ENDED, ["fault", "freeze_worker", [95, 99]], start(1, "b")],
    "a step that repeats": [*WORKFLOW, *call(2, "b"), *call(2, "c")],
    "a later send": [*REPLACED, ["indexed", 2, "k"]],
    "a tenant at its limit": three_at_once(limit=3),
    "an excess in an outage": [*three_at_once(limit=2), ["fault", "kill_broker", [99, 101]]],
    "a planned retry": call(1, "a", attempt=2, failures=1),
}
HARMFUL = [
    ("lost", 1, [["accepted", 1, None]]),
    ("without a result", 1, [*RAN, status(1, "running")]),
    ("wrong result", 1, [*RAN, status(1, "done", "b")]),
    ("wrong result", 1, [*kept(1), status(1, "cancelled")]),
    ("result changed", 1, [*RAN, *call(1, "b"), status(1, "done", "b"), status(1, "done", "a")]),
    ("ran after its end", 1, [*ENDED, start(1, "b")]),
    ("ran after its end", 1, [*ENDED, ["fault", "freeze_worker", [90, 95]], start(1, "b")]),
    ("ran after its end", 2, [*WORKFLOW, *call(2, "b"), status(2, "done", "b"), start(2, "c")]),
    ("stranded", 1, [*WORKFLOW[:-1], status(1, "waiting")]),
    ("under two ids", 2, [*WORKFLOW, *call(2, "b"), *call(2, "c", id="second")]),
    ("last send dropped", 1, REPLACED),
    ("over its tenant's limit", 3, [*three_at_once(limit=2), ["fault", "kill_worker", [99, 101]]]),
    ("attempt wasted", 1, call(1, "a", attempt=2, failures=0)),
]


def found_in(entries):
    return {kind: ns for kind, ns in feature_checker.violations(entries, [], []).items() if ns}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_the_guarantees_allow_is_no_violation(case):
    assert found_in(HARMLESS[case]) == {}


@pytest.mark.parametrize(("kind", "n", "entries"), HARMFUL)
def test_each_violation_is_noticed(kind, n, entries):
    assert found_in(entries) == {kind: [n]}
