"""Finds the violations of guarantees 13 and 14, and of what tenants and `debounce` promise.

Like `checker`, it knows nothing of Postroad. It reads these entries of the journal:

    start           a call began. Each call has a `value` of its own, which it returns.
    done, failed    the call with that value is about to return, or to raise
    kept            an accepted message keeps a result. A workflow lists its `steps`.
    indexed         a call for this debounced key has succeeded
    cancelling      a sender is about to cancel the message
    status          a sender, a workflow or the final reader was told this state and value
    fault           the storm injected this fault between two times
"""

from collections import defaultdict

from tests.chaos import checker

ENDS = {"done", "dead", "cancelled", "expired", "replaced"}
_OUTAGES = {"freeze_worker", "fill_storage", "lock_the_file", "kill_broker", "cut_connections"}
_RECOVERY = 2
"""Seconds after a fault, in which a worker may still act on a lease that has lapsed."""


def violations(entries, orders, payments):
    """The numbers of the messages that show each kind of violation."""
    found = checker.violations(entries, orders, payments)
    kept, statuses = dict(_select(entries, "kept")), dict(_select(entries, "status"))
    states = {n: statuses.get(n, {}).get("state") for n in kept}
    unended = [n for n, state in states.items() if state not in ENDS]
    dropped = {n for n, state in states.items() if state in ("cancelled", "replaced")}
    return found | {
        "lost": [n for n in found["lost"] if n not in dropped],
        "without a result": [n for n in unended if "steps" not in kept[n]],
        "wrong result": _wrong_results(entries, kept),
        "result changed": _changed_results(entries),
        "ran after its end": _ran_after_the_end(entries),
        "stranded": [n for n in unended if "steps" in kept[n]],
        "under two ids": _under_two_ids(entries),
        "last send dropped": _dropped_last_sends(entries, kept),
        "over its tenant's limit": _over_the_limit(entries),
        "attempt wasted": _wasted_attempts(entries),
    }


def _select(entries, kind):
    return [(n, details) for what, n, details in entries if what == kind]


def _calls(entries, kind):
    """Those of the plain load are left out, since they have no details."""
    return [(n, call) for n, call in _select(entries, kind) if isinstance(call, dict)]


def _ends(entries):
    return [(n, status) for n, status in _select(entries, "status") if status["state"] in ENDS]


def _wrong_results(entries, kept):
    """The messages with an end that nothing explains, such as a value that no call returned."""
    possible = {(n, "done", call["value"]) for n, call in _calls(entries, "done")}
    possible |= {(n, "cancelled", None) for n, _ in _select(entries, "cancelling")}
    possible |= {(n, "replaced", None) for n in kept if "debounced" in kept[n]}
    return sorted({n for n, s in _ends(entries) if (n, s["state"], s["value"]) not in possible})


def _changed_results(entries):
    ends, found = {}, set()
    for n, status in _select(entries, "status"):
        if ends.get(n, status) != status:
            found.add(n)
        elif status["state"] in ENDS:
            ends[n] = status
    return sorted(found)


def _ran_after_the_end(entries):
    """A worker that is frozen just as it begins a call makes that call late (guarantee 3)."""
    freezes = [times for name, times in _select(entries, "fault") if name == "freeze_worker"]
    ended, found = set(), []
    for what, n, details in entries:
        if what == "status" and details["state"] in ENDS:
            ended.add(n)
        elif what == "start" and n in ended:
            thaws = [(thaw - 0.5, thaw) for _, thaw in freezes]
            found += [] if _is_during(thaws, details["at"]) else [n]
    return found


def _under_two_ids(entries):
    ids = defaultdict(set)
    for n, call in _calls(entries, "start"):
        ids[n].add(call["id"])
    steps = [step for _, kept in _select(entries, "kept") for step in kept.get("steps", [])]
    return [step for step in steps if len(ids[step]) > 1]


def _dropped_last_sends(entries, kept):
    """A debounced key's last accepted message must run, or a later one that was not confirmed."""
    last = {details["debounced"]: n for n, details in kept.items() if "debounced" in details}
    ran = defaultdict(int)
    for n, key in _select(entries, "indexed"):
        ran[key] = max(ran[key], n)
    return [n for key, n in last.items() if ran[key] < n]


def _over_the_limit(entries):
    """The messages that started while their tenant already had all the calls that it may have.

    A call with no recorded end was killed at an unknown time, and so does not count. A worker that
    cannot reach the store may exceed the limit, so a start during an outage does not count either.
    """
    outages = [times for name, times in _select(entries, "fault") if name in _OUTAGES]
    ended = {call["value"] for _, call in _calls(entries, "done") + _calls(entries, "failed")}
    running, found = {}, []
    for what, n, call in entries:
        if not isinstance(call, dict):
            continue
        if what in ("done", "failed"):
            running.pop(call["value"], None)
        elif what == "start" and "tenant" in call and call["value"] in ended:
            beside = list(running.values()).count(call["tenant"])
            if beside >= call["limit"] and not _is_during(outages, call["at"]):
                found.append(n)
            running[call["value"]] = call["tenant"]
    return found


def _wasted_attempts(entries):
    """Only a planned failure may cost an attempt. Waits, crashes and split batches may not."""
    calls = [(n, call) for n, call in _calls(entries, "start") if "attempt" in call]
    return sorted({n for n, call in calls if call["attempt"] > call["failures"] + 1})


def _is_during(faults, moment):
    return any(began <= moment <= ended + _RECOVERY for began, ended in faults)
