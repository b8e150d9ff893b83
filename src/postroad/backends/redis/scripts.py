"""Loading the Lua scripts, one file for each operation.

A line `--include a b` in a script is replaced by base.lua, a.lua and b.lua from lua/lib.
"""

import hashlib
import math
import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple


class LuaScript(NamedTuple):
    source: bytes
    digest: str


class ScriptCall:
    """A script and its arguments. It reads named ones from `ARGS`, and raw ones from `ARGV[2:]`."""

    __slots__ = ("named", "raw", "script")

    def __init__(self, script: str, *raw: bytes, **named: Any) -> None:
        self.script = _load(script)
        self.raw = raw
        # Lua decodes JSON's null as a true value, so None is sent as false.
        self.named: dict[str, Any] = {
            name: False if value is None else value for name, value in named.items()
        }


def milliseconds(seconds: float) -> int:
    """Round up to whole milliseconds, within the range that Lua's numbers hold exactly."""
    return math.ceil(min(max(seconds * 1000, 0), 2**50))


@cache
def _load(name: str) -> LuaScript:
    def paste(line: re.Match[str]) -> str:
        return "".join(_read(f"lib/{part}") for part in ["base", *line[1].split()])

    source = re.sub(r"^--include\b(.*)", paste, _read(name), flags=re.MULTILINE).encode()
    return LuaScript(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())


def _read(name: str) -> str:
    return (files(__package__) / f"lua/{name}.lua").read_text("utf-8")
