from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from postroad import event


class Base:
    pass


@event("row.added", topic="row")
@dataclass
class Added(Base):
    n: int


@event("row.removed", topic="row")
@dataclass
class Removed(Base):
    n: int


def taking(annotation):
    def insert(rows): ...

    insert.__annotations__ = {"rows": annotation}
    return insert


def test_any_annotation_that_a_list_of_the_events_fits_is_accepted(app):
    fitting = [list[Added | Removed], Sequence[Base], Iterable[Any], list, object, Any]
    fitting += ["list[Base]", "list[OnlyForTypeCheckers]", list[Base] | None]
    for n, annotation in enumerate(fitting):
        app.on(Added, Removed, group=f"g{n}", batch_size=2)(taking(annotation))
    assert len(app._registry.handlers) == len(fitting)


@pytest.mark.parametrize("annotation", [Added, "Added", list[Removed], set[Added], tuple[Added]])
def test_an_annotation_that_a_batch_does_not_fit_is_refused(app, annotation):
    with pytest.raises(ValueError, match=r"takes rows: .* Annotate it as list\[Added\]"):
        app.on(Added, batch_size=2)(taking(annotation))


def test_a_list_without_batch_size_is_refused(app):
    with pytest.raises(ValueError, match=r"called with one event\. Add batch_size="):
        app.on(Added)(taking(list[Added]))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batch_size": 0}, "from 1 to 10,000"),
        ({"batch_size": True}, "from 1 to 10,000"),
        ({"batch_wait": "1s"}, "means nothing without batch_size"),
        ({"batch_size": 2, "batch_wait": "soon"}, "batch_wait='soon'"),
        ({"batch_size": 2, "expires": "1s"}, "Give a shorter batch_wait"),
    ],
)
def test_bad_options_are_refused(app, options, text):
    with pytest.raises(ValueError, match=text):
        app.on(Added, **options)


def test_a_task_takes_no_batches(app):
    with pytest.raises(ValueError, match="Only a subscription takes batches"):
        app.task(batch_size=2)
