"""Makes a form act once, however often a double click or a reload sends it."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, NamedTuple

from postroad.admin.locks import exclusive
from postroad.client.connections import Connections

Tone = Literal["good", "warn"]

_MAX_REMEMBERED = 1_000
_RETENTION = 86_400


class ActionReport(NamedTuple):
    """What an action has done, as the notice on the page that comes next."""

    url: str
    notice: str
    tone: Tone = "good"


class Submissions:
    """Remembers the reports of forms. Each page gives its forms a new `submission` field."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._reports: dict[str, ActionReport] = {}

    async def run_once(
        self,
        path: str,
        form: Mapping[str, str],
        act: Callable[[], Awaitable[ActionReport]],
        back: str,
    ) -> ActionReport:
        """Act, unless this form has acted. A form that raised may be sent again.

        A repeat gets the first report. If another process has acted, it leads to the page `back`.
        """
        if "submission" not in form:  # A script sends no such field, and may repeat an action.
            return await act()
        key = hashlib.sha256(repr((path, sorted(form.items()))).encode()).hexdigest()[:32]
        async with exclusive(self._connections, f"form {key}") as lock:
            if key in self._reports or lock.is_done:
                notice = "This form was sent twice. It acted the first time, and not again."
                return self._reports.get(key, ActionReport(back, notice))
            report = self._reports[key] = await act()
            lock.done_for = _RETENTION
        if len(self._reports) > _MAX_REMEMBERED:
            del self._reports[next(iter(self._reports))]
        return report
