"""Programs that conda-forge lacks, and `.ci/run` installs from Debian."""

import os
import shutil

import pytest


def installed(name):
    """The program's path. If it is missing the test skips, or in CI fails."""
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is not installed")
