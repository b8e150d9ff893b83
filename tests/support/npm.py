"""Packages from npm, fetched once, and the Node that runs them."""

import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.support import conda

_INSTALL = "install --ignore-scripts --omit=optional --no-audit --no-fund --no-update-notifier"


def node():
    return _programs() / "node"


def fetch(manifest):
    """A folder for NODE_PATH with the packages of a package.json, outside the repository.

    If fetching fails the test skips, or in CI fails.
    """
    digest = hashlib.sha256(manifest.read_bytes()).hexdigest()[:8]
    folder = conda.CACHE / f"{manifest.parent.name}-modules-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(conda.CACHE / "npm.lock"):
        if not (folder / "complete").exists():
            shutil.copy(manifest, folder)
            done = subprocess.run(
                [_programs() / "npm", *_INSTALL.split()],
                cwd=folder,
                env=os.environ | {"PATH": f"{_programs()}{os.pathsep}{os.environ['PATH']}"},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                conda.give_up(f"npm could not fetch the packages of {manifest}: {done.stderr}")
            (folder / "complete").touch()
    return folder / "node_modules"


@cache
def _programs():
    """The folder of the machine's own node and npm, or else of those from conda-forge."""
    if (npm := shutil.which("npm")) and Path(npm).with_name("node").exists():
        return Path(npm).parent
    return conda.fetch("nodejs", "22.*")
