"""The source of earlier releases, taken from git history."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support.processes import ROOT


def unpack_release(commit, folder):
    """Return the folder that has the release's `postroad` package."""
    done = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if done.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This checkout lacks commit {commit}: {done.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder / "src"
