"""Giving the worker consistent clocks under freezegun. time-machine needs nothing of the kind."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


@contextmanager
def consistent_clocks() -> Iterator[None]:
    """Have Postroad and asyncio see the frozen date on every thread, and a real `monotonic()`.

    freezegun stops `monotonic()`, so that no timer would fire. And it shows the real date to code
    near the start of a thread, so that two threads would disagree on when a message is due. It has
    no setting for either, so this replaces the function with which it chooses.
    """
    if find_spec("freezegun") is None:
        yield
        return
    api: Any = import_module("freezegun.api")
    original, depth = api._should_use_real_time, api.call_stack_inspection_limit

    def should_use_real_time() -> bool:
        clock, caller = sys._getframe(1), sys._getframe(2)
        if caller.f_globals.get("__name__", "").startswith(("postroad.", "asyncio.")):
            return "monotonic" in clock.f_code.co_name or not api.freeze_factories
        return bool(original())

    with patch.multiple(
        api,
        _should_use_real_time=should_use_real_time,
        call_stack_inspection_limit=depth and depth + 1,  # The original now sees one more frame.
    ):
        yield
