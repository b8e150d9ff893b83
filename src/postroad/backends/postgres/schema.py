"""The schema, as numbered migration steps in sql/schema.

The statements of a released step never change. To change the schema, add a step.
"""

from importlib.resources import files

from postroad.backends.shared.sql import load_statements

SQL = load_statements(__package__, "migrate.sql")

_STEPS = {
    int(file.name.partition("_")[0]): file
    for file in (files(__package__) / "sql" / "schema").iterdir()
    if file.name.endswith(".sql")
}
VERSION = max(_STEPS)


def migration_script() -> str:
    """One transaction that applies whichever steps a database lacks."""
    steps = (
        SQL["step"].format(version=version, sql=_STEPS[version].read_text("utf-8"))
        for version in sorted(_STEPS)
    )
    return SQL["script"].format(steps="\n\n".join(steps))
