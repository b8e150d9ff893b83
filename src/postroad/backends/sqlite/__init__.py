"""The default backend. Each message is a row in one SQLite file, and workers lease the rows."""

from postroad.backends.shared.url_options import check_option_names
from postroad.backends.sqlite.broker import SQLiteBroker
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker

_IGNORED_OPTIONS = (
    "timeout",
    "check_same_thread",
    "isolation_level",
    "detect_types",
    "cached_statements",
)
"""SQLAlchemy's settings for the app's own connections. With them, one URL can serve both."""


def create(url: BrokerURL) -> Broker:
    check_option_names(url, _IGNORED_OPTIONS)
    return SQLiteBroker(url.path)
