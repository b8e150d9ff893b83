"""What an operator can do, on any backend. Only `Admin` is public.

`Admin`, the command line and the dashboard all call the modules of this package, whose coroutines
run on the I/O thread.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postroad.admin.api import Admin
else:
    # It loads at first use, because workers import a few modules here and do not need the others.
    def __getattr__(name):
        if name != "Admin":
            raise AttributeError(f"module 'postroad.admin' has no attribute {name!r}")
        from postroad.admin.api import Admin

        return Admin


__all__ = ["Admin"]
