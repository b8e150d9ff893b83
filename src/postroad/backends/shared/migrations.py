"""The numbered migration steps of a SQL backend, which are the files in its sql/schema.

The statements of a released step never change. To change a schema, add a step.

A database has a row for each step that it has had, and a process refuses the database if the
highest number there is one that it does not know. A step named `*.additive.sql` leaves earlier
releases working, so it is recorded under its negated number, which locks nobody out. Such a step
may add things, or replace a function with one that still serves its old callers.
"""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable

from postroad.backends.shared.records import check_version


@dataclass(frozen=True)
class MigrationStep:
    version: int
    """The number that is recorded in the database. It is negative for an additive step."""
    file: Traversable

    def sql(self) -> str:
        return self.file.read_text("utf-8")


def load_steps(package: str) -> list[MigrationStep]:
    steps = []
    for file in (files(package) / "sql" / "schema").iterdir():
        if file.name.endswith(".sql"):
            number = int(file.name.partition("_")[0])
            is_additive = file.name.endswith(".additive.sql")
            steps.append(MigrationStep(-number if is_additive else number, file))
    return sorted(steps, key=lambda step: abs(step.version))


def missing_steps(
    steps: list[MigrationStep], applied: Collection[int], database: object
) -> list[MigrationStep]:
    """The steps that a database lacks. Refuse it if it has one that this release cannot use."""
    check_version(database, max(applied, default=0), max(step.version for step in steps))
    return [step for step in steps if step.version not in applied]
