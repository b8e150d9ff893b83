"""Dividing a worker's credit among a queue's sub-queues. No I/O happens here."""

from collections.abc import Collection, Mapping, Sequence

from postroad.core.priorities import TURN_EVERY


class Turns:
    """Gives turns to the highest level with work, except for one in `TURN_EVERY` to each other.

    The sub-queues of one level share its turns equally. Only asking shows whether a sub-queue has
    work, so the credit goes round: one that is found empty passes its turns on to the others. Once
    the credit is used up or all have been asked, a new round begins.
    """

    def __init__(self, levels: Sequence[Sequence[str]]) -> None:
        """`levels` has the names of each level's sub-queues, highest level first."""
        self._levels = [list(names) for names in levels]
        """In each level, the sub-queue that has gone longest without a turn comes first."""
        self._count = sum(map(len, levels))
        self._waited = [0] * len(levels)
        """For each level, how many turns have passed that it has not had its share of. This is
        negative for a level that has had its share before a higher one could deliver."""
        self._highest = 0
        self.empty: set[str] = set()
        """The sub-queues that were found empty in this round."""
        self._idle: set[str] = set()
        """Those that have given nothing since they were last found empty."""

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

    def assume_still_empty(self) -> None:
        """Spend no turns of this round on finding the idle sub-queues empty again."""
        self.empty |= self._idle

    def start_round(self) -> None:
        self.empty.clear()
