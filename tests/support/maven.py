"""Jars from Maven Central, fetched once, and the Java that runs them."""

import hashlib
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.support import conda

QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
"""Flags that trade top speed for a quick start and less work in the background."""

_OLDEST_JAVA = 17
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>postroad</groupId><artifactId>tests</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)


def java(program="java"):
    """The path of a program of the JDK, such as `java`, `javac` or `keytool`."""
    return _java_home() / "bin" / program


def fetch(name, *coordinates):
    """A folder with the jars of each `group:artifact:version`, and of all that they need.

    If fetching fails the test skips, or in CI fails.
    """
    digest = hashlib.sha256(" ".join(coordinates).encode()).hexdigest()[:8]
    folder = conda.CACHE / f"{name}-jars-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(conda.CACHE / "maven.lock"):
        if not (folder / "complete").exists():
            dependencies = "".join(_DEPENDENCY.format(*each.split(":")) for each in coordinates)
            (folder / "pom.xml").write_text(_POM.format(dependencies))
            maven = shutil.which("mvn") or conda.fetch("maven") / "mvn"
            done = subprocess.run(
                [maven, "-q", "-B", _COPY, "-DincludeScope=runtime", "-DoutputDirectory=libs"],
                cwd=folder,
                env=os.environ | {"JAVA_HOME": str(_java_home())},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                conda.give_up(f"Maven could not fetch {name}: {done.stdout}{done.stderr}")
            (folder / "complete").touch()
    return folder / "libs"


@cache
def _java_home():
    """The machine's own JDK if it is new enough, or else one from conda-forge."""
    if javac := shutil.which("javac"):
        said = subprocess.run([javac, "-version"], capture_output=True, text=True).stdout
        if (version := re.match(r"javac (\d+)", said)) and int(version[1]) >= _OLDEST_JAVA:
            return Path(javac).resolve().parents[1]
    return (conda.fetch("openjdk", f">={_OLDEST_JAVA}") / "javac").resolve().parents[1]
