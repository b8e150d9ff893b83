"""Makes a form act once, however often a double click or a reload sends it."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, NamedTuple

from postroad.admin.locks import exclusive
from postroad.client.connections import Connections

Tone = Literal["good", "warn"]

_MAX_REMEMBERED = 1_000
_RETENTION = 86_400


class Outcome(NamedTuple):
    """What an action has done, as the notice on the page that comes next."""

    url: str
    notice: str
    tone: Tone = "good"


class Submissions:
    """Remembers the outcomes of forms. Each page gives its forms a new `submission` field."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._outcomes: dict[str, Outcome] = {}

    async def run_once(
        self, path: str, form: Mapping[str, str], act: Callable[[], Awaitable[Outcome]], back: str
    ) -> Outcome:
        """Act, unless this form has acted. A form that raised may be sent again.

        A repeat gets the first outcome, or goes `back` if only another process knows that.
        """
        if "submission" not in form:  # A script means every request that it sends.
            return await act()
        key = hashlib.sha256(repr((path, sorted(form.items()))).encode()).hexdigest()[:32]
        async with exclusive(self._connections, f"form {key}") as turn:
            if key in self._outcomes or turn.is_done:
                notice = "This form was sent twice. It acted the first time, and not again."
                return self._outcomes.get(key, Outcome(back, notice))
            outcome = self._outcomes[key] = await act()
            turn.done_for = _RETENTION
        if len(self._outcomes) > _MAX_REMEMBERED:
            del self._outcomes[next(iter(self._outcomes))]
        return outcome
