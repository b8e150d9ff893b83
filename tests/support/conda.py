"""Programs from conda-forge, fetched once. Run it with a package and a version to fetch one."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import pytest
import rattler
from filelock import FileLock

# Not under the home folder: PostgreSQL refuses root, and its other user must be able to read this.
CACHE = Path(tempfile.gettempdir()) / f"postroad-test-servers-{os.getuid()}"


def fetch(package, version=""):
    """The folder of the package's programs. If fetching fails the test skips, or in CI fails."""
    prefix = CACHE / package
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not (prefix / "complete").exists():
            try:
                asyncio.run(_install(f"{package} {version}".strip(), prefix))
            except Exception as error:
                give_up(f"{package} could not be fetched from conda-forge: {error}")
            (prefix / "complete").touch()
    return prefix / "bin"


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


async def _install(spec, prefix):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)


if __name__ == "__main__":
    print(fetch(*sys.argv[1:]))
