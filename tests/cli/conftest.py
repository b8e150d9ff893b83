"""The command as a newcomer runs it: in an empty folder, with no broker set."""

from functools import partial

import pytest

from tests.support.cli import call_cli
from tests.support.processes import run_cli


@pytest.fixture
def cli(tmp_path):
    """Calls the command inside the test's process."""
    return partial(call_cli, cwd=tmp_path)


@pytest.fixture
def cli_process(tmp_path):
    """Runs the command as a process, to start a worker or to see all that it prints."""
    return partial(run_cli, cwd=tmp_path)
