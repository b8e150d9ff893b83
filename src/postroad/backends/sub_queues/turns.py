"""Dividing a worker's credit among a queue's sub-queues. No I/O happens here."""

from collections.abc import Collection, Mapping, Sequence

from postroad.core.priorities import TURN_EVERY


class Turns:
    """Decides how many messages to ask each sub-queue for. A *turn* is one message.

    Each lower level gets one turn in `TURN_EVERY`, and the highest level with work gets the rest.
    The sub-queues of one level share its turns equally.

    Only a fetch shows whether a sub-queue has work, so using up a credit may take several fetches,
    which make a *round*. A sub-queue that is found empty gets no more turns in that round. A new
    round begins once the credit is used up or all have been asked.
    """

    def __init__(self, levels: Sequence[Sequence[str]]) -> None:
        """`levels` has the names of each level's sub-queues, highest level first."""
        self._levels = [list(names) for names in levels]
        """In each level, the sub-queue that has gone longest without a turn comes first."""
        self._count = sum(map(len, levels))
        self._waited = [0] * len(levels)
        """For each level, the turns of all levels so far, less `TURN_EVERY` for each of its own.
        It is owed a turn at `TURN_EVERY`, and is negative if it has had more than its share."""
        self._highest = 0
        self.empty: set[str] = set()
        """The sub-queues that count as empty for the rest of this round."""
        self._idle: set[str] = set()
        """Those that were found empty, in any round, and have delivered nothing since."""

    @property
    def are_all_empty(self) -> bool:
        return len(self.empty) == self._count

    def divide(self, count: int) -> dict[str, int]:
        """How many of the next `count` turns each sub-queue gets, if it gets any."""
        candidates = {
            level: names
            for level, all_names in enumerate(self._levels)
            if (names := [name for name in all_names if name not in self.empty])
        }
        if not candidates:
            return {}
        self._highest, *lower = candidates
        shares, left = {}, count
        for level in sorted(lower, key=lambda level: -self._waited[level]):
            shares[level] = min(max(self._waited[level] + count, 0) // TURN_EVERY, left)
            left -= shares[level]
        shares[self._highest] = left
        turns: dict[str, int] = {}
        for level, share in shares.items():
            each, extra = divmod(share, len(candidates[level]))
            turns |= {name: each + (at < extra) for at, name in enumerate(candidates[level])}
        return {name: count for name, count in turns.items() if count}

    def record(
        self, taken: Mapping[str, int], found_empty: Collection[str], *, has_skipped: bool = False
    ) -> None:
        """Note how many messages each sub-queue has just given, and which ones have no more.

        `has_skipped` says that some tenants were left out, so an empty level may still have work.
        """
        self.empty.update(found_empty)
        self._idle = self._idle.difference(name for name, count in taken.items() if count)
        self._idle.update(found_empty)
        total = sum(taken.values())
        for level, names in enumerate(self._levels):
            own = sum(taken.get(name, 0) for name in names)
            self._waited[level] += total - own * TURN_EVERY
            is_empty = self.empty.issuperset(names)
            if is_empty and has_skipped and not own:
                self._waited[level] = min(self._waited[level], TURN_EVERY)
            elif is_empty or level == self._highest:
                self._waited[level] = 0
            names.sort(key=lambda name: taken.get(name, 0))
        if total and (self.are_all_empty or not found_empty):
            self.start_round()

    def pass_over_idle(self) -> None:
        """Count the idle sub-queues as empty in this round, without a fetch to confirm it."""
        self.empty |= self._idle

    def start_round(self) -> None:
        self.empty.clear()
