"""The Jinja environment, and the filters that the templates use."""

import time
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from postroad.admin.schedules import OVERDUE_AFTER
from postroad.core.text import counted, printable, span

_MAX_EXCERPT = 2_000
_TONES = {
    "good": ("done", "ok"),
    "bad": ("dead",),
    "main": ("running",),
    "second": ("suspended", "snoozed"),
    "faint": ("duplicate", "skipped", "cancelled", "expired", "replaced", "gone", "unknown"),
}


def _as_text(value: object) -> object:
    """Spell out characters that are invisible or reorder the line. Autoescape handles markup."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _figure(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 10 or not value else f"{value:.1f}"


def _utc(moment: float | datetime) -> str:
    if not isinstance(moment, datetime):
        moment = datetime.fromtimestamp(moment, UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def _ago(moment: float | datetime) -> str:
    """A moment relative to now, such as "3 min ago" or "in 2 h"."""
    seconds = time.time() - (moment.timestamp() if isinstance(moment, datetime) else moment)
    if abs(seconds) < 2:
        return "just now"
    return f"{span(seconds)} ago" if seconds > 0 else f"in {span(-seconds)}"


def _tone(state: str) -> str:
    """The CSS class that colours a state or an outcome."""
    return next((tone for tone, states in _TONES.items() if state in states), "warn")


def _excerpt(body: bytes | str) -> str:
    start = body[:_MAX_EXCERPT]
    text = start if isinstance(start, str) else start.decode(errors="replace")
    return text + "…" * (len(body) > _MAX_EXCERPT)


def _is_overdue(tick: datetime | None) -> bool:
    return tick is not None and tick.timestamp() < time.time() - OVERDUE_AFTER


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals["now"] = time.time
templates.tests["overdue"] = _is_overdue
templates.filters |= {
    "span": span,
    "counted": counted,
    "figure": _figure,
    "utc": _utc,
    "ago": _ago,
    "tone": _tone,
    "excerpt": _excerpt,
}
