"""The `postroad` command, called inside the test's own process to save a start of Python."""

import gc
import io
import os
import sys
from contextlib import chdir
from subprocess import CompletedProcess
from unittest.mock import patch

from postroad.cli import main
from postroad.client import connections
from tests.support.processes import ROOT


def call_cli(*args, env=None, cwd=ROOT, stdin=b""):
    """Like `run_cli`, for a command that does its work and ends.

    Use `run_cli` to start a worker, to import an app, or to check all that a process prints:
    log lines and the output of C libraries are missing from this `stderr`.
    """
    arguments = list(map(str, args))
    stdout, stderr = _text_stream(), _text_stream()
    # The command opens connections of its own, or it would see what the test's app has cached.
    opened = {}
    with (
        chdir(cwd),
        patch.dict(os.environ, env or {}),
        patch.multiple(
            sys, stdin=_text_stream(stdin), stdout=stdout, stderr=stderr, path=sys.path.copy()
        ),
        patch.object(connections, "_open", opened),
        patch.object(gc, "freeze"),  # Or nothing that is alive now would ever be collected.
    ):
        code = _exit_code(arguments)
    # The end of a process would close these. A garbage collection would too, but it takes long,
    # and also runs the finalizers of whatever earlier tests have left.
    for connection in opened.values():
        connection._finalizer()
    return CompletedProcess(arguments, code, _text_of(stdout), _text_of(stderr))


def _exit_code(arguments):
    try:
        main(arguments)
    except SystemExit as stop:
        return stop.code or 0
    return 0


def _text_stream(content=b""):
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", write_through=True)


def _text_of(stream):
    return stream.buffer.getvalue().decode()
