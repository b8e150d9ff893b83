"""`load` for the first release, whose modules have other names."""

import sys
from importlib import import_module

from tests.support import short_waits

sys.modules["postroad.core.errors"] = import_module("postroad.errors")  # Only the release has it.
short_waits.shorten = lambda *names: None

from tests.chaos.load import app, send  # noqa: E402

__all__ = ["app"]

if __name__ == "__main__":
    send(int(sys.argv[1]))
