"""The Jinja environment, and the filters that the templates use."""

import time
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from postroad.core.text import counted, printable, span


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


def _ago(timestamp: float) -> str:
    seconds = time.time() - timestamp
    return "just now" if seconds < 2 else f"{span(seconds)} ago"


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "span": span,
    "counted": counted,
    "figure": _figure,
    "utc": _utc,
    "ago": _ago,
}
