"""Finds a storm's violations in the journal and the user's tables. It knows nothing of Postroad."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise


def read(journal, only=""):
    """The journal's entries, or those of one kind."""
    entries = []
    for line in journal.read_text().splitlines():
        if line.startswith(f'["{only}'):
            with suppress(ValueError):  # Its writer was killed.
                entries.append(tuple(json.loads(line)))  # The collector soon stops visiting tuples.
    return entries


def violations(entries, orders, payments):
    """The numbers of the messages that show each kind of violation."""
    accepted = {n for what, n, _ in entries if what == "accepted"} | set(orders)
    done = {n for what, n, _ in entries if what == "done"}
    return {
        "lost": sorted((accepted - done) | (set(orders) - set(payments))),
        "out of order": _out_of_order(entries),
        "repeated": [n for n, times in Counter(payments).items() if times > 1],
        "never committed": sorted(set(payments) - set(orders)),
    }


def _out_of_order(entries):
    """The messages that started before the previous one of their key had ever succeeded."""
    by_key = defaultdict(list)
    for what, n, key in entries:
        if what == "accepted" and key is not None:
            by_key[key].append(n)
    ahead = {later: earlier for line in by_key.values() for earlier, later in pairwise(line)}
    done, found = set(), []
    for what, n, _ in entries:
        if what == "done":
            done.add(n)
        elif what == "start" and n in ahead and ahead[n] not in done:
            found.append(n)
    return found
