"""Keeping a test that forgot the kit from filling the developer's real queues unnoticed."""

import os
import sys
import warnings
from pathlib import Path

from django.conf import settings

from postroad.client.registry import Registry
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

USE_THE_KIT = (
    "Open the test kit: `self.enterContext(postroad.testing.Kit())` in setUp, or pytest's"
    " postroad_kit fixture."
)


class SendGuard:
    """Checks each send that a test makes outside the kit.

    Create it at start-up, before the test runner renames the databases.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._real_databases = _database_names() - _database_names(of_tests=True)
        self._variable_at_start = os.environ.get("POSTROAD_BROKER")

    def __call__(self) -> None:
        """Refuse a test's send to a broker that is certainly real. Warn if it only may be."""
        if not is_testing():
            return
        url = self._registry.connection().url
        variable = os.environ.get("POSTROAD_BROKER")
        is_in_variable = bool(variable and BrokerURL(variable).secret == url.secret)
        is_real_database = url.path in self._real_databases
        if not is_in_variable and (is_real_database or not self._registry.names_broker()):
            raise ConfigError(
                f"This test would send to {url}, which is not a test's broker. {USE_THE_KIT} To"
                " send there on purpose, set POSTROAD_BROKER to it."
            )
        is_test_database = not is_real_database and url.path in _database_names()
        if not is_test_database and not (is_in_variable and variable != self._variable_at_start):
            _warn(f"This test sends to the real broker {url}. {USE_THE_KIT}")


def is_testing() -> bool:
    """Django's test runner and pytest-django both call `setup_test_environment`, which sets it."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def _database_names(of_tests: bool = False) -> set[str]:
    """The names of Django's databases, as `BrokerURL.path` would give them."""
    names = set()
    for database in settings.DATABASES.values():
        if name := (database.get("TEST", {}) if of_tests else database).get("NAME"):
            is_file = "sqlite" in database.get("ENGINE", "")
            names.add(str(Path(name).resolve() if is_file else name))
    return names


def _warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    except RuntimeWarning as warning:  # Even under `-W error`, a test may name its broker and send.
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)
