"""Lays out the service map in three columns: publishers, events and subscribers."""

from dataclasses import dataclass

from postroad.admin.service_map import EventRoute

# All sizes are in pixels.
_ROW_HEIGHT, _BOX_HEIGHT, _COLUMN_GAP, _HEADING_HEIGHT = 38, 28, 220, 30
_CHARACTER_WIDTH, _PADDING = 7.9, 28


@dataclass
class Box:
    """The rectangle of one app or event."""

    name: str
    is_event: bool
    x: float
    y: float
    width: float
    height: float = _BOX_HEIGHT


@dataclass
class Link:
    """The line between an app and an event."""

    app: str
    event: str
    path: str


@dataclass
class Diagram:
    """The whole map. Each heading has its x position."""

    width: float
    height: float
    headings: list[tuple[str, float]]
    boxes: list[Box]
    links: list[Link]


def lay_out(routes: dict[str, EventRoute]) -> Diagram | None:
    """Return the diagram, or None if there are no events to show."""
    # Events are grouped by publisher, so that the lines on the left seldom cross.
    ordered = sorted(routes, key=lambda event: (routes[event].publishers or ["~"], event))
    published = [(app, event) for event in ordered for app in routes[event].publishers]
    handled = [(app, event) for event in ordered for app in routes[event].subscribers]
    columns = {
        "Published by": sorted({app for app, _ in published}),
        "Event": ordered,
        "Handled by": sorted({app for app, _ in handled}),
    }
    rows = max(map(len, columns.values()))
    if not rows:
        return None
    x, headings, placed = 1.0, [], []
    for heading, names in columns.items():
        width = max(map(len, [heading, *names])) * _CHARACTER_WIDTH + _PADDING
        spacing = rows / max(len(names), 1) * _ROW_HEIGHT
        top = _HEADING_HEIGHT + (spacing - _ROW_HEIGHT) / 2
        boxes = (
            Box(n, heading == "Event", x, top + at * spacing, width) for at, n in enumerate(names)
        )
        placed.append({box.name: box for box in boxes})
        headings.append((heading, x + width / 2))
        x += width + _COLUMN_GAP
    publishers, events, handlers = placed
    links = [Link(app, e, _path(publishers[app], events[e])) for app, e in published]
    links += [Link(app, e, _path(events[e], handlers[app])) for app, e in handled]
    all_boxes = [box for column in placed for box in column.values()]
    return Diagram(
        x - _COLUMN_GAP + 1, _HEADING_HEIGHT + rows * _ROW_HEIGHT, headings, all_boxes, links
    )


def _path(left: Box, right: Box) -> str:
    start, middle = left.x + left.width, right.x - _COLUMN_GAP / 2
    y1, y2 = left.y + _BOX_HEIGHT / 2, right.y + _BOX_HEIGHT / 2
    return (
        f"M{start:.0f},{y1:.0f}C{middle:.0f},{y1:.0f} {middle:.0f},{y2:.0f} {right.x:.0f},{y2:.0f}"
    )
