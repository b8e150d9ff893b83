"""Lays out the service map in three columns: publishers, events and subscribers."""

from dataclasses import dataclass

from postroad.admin.service_map import AppRole

# All sizes are in pixels.
_ROW_HEIGHT, _BOX_HEIGHT, _COLUMN_GAP, _HEADING_HEIGHT = 46, 32, 150, 30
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
class Diagram:
    """The whole map. Each heading has its x position, and each link is an SVG path."""

    width: float
    height: float
    headings: list[tuple[str, float]]
    boxes: list[Box]
    links: list[str]


def lay_out(roles: dict[str, AppRole]) -> Diagram | None:
    """Return the diagram, or None if there are no events to show."""
    published = [(app, event) for app, role in roles.items() for event in role.publishes]
    handled = [(event, app) for app, role in roles.items() for event, _ in role.handles]
    columns = {
        "Published by": sorted({app for app, _ in published}),
        "Event": sorted({event for _, event in published} | {event for event, _ in handled}),
        "Handled by": sorted({app for _, app in handled}),
    }
    rows = max(map(len, columns.values()))
    if not rows:
        return None
    x, headings, placed = 1.0, [], []
    for heading, names in columns.items():
        width = max(map(len, [heading, *names])) * _CHARACTER_WIDTH + _PADDING
        top = _HEADING_HEIGHT + (rows - len(names)) * _ROW_HEIGHT / 2
        boxes = (
            Box(n, heading == "Event", x, top + at * _ROW_HEIGHT, width)
            for at, n in enumerate(names)
        )
        placed.append({box.name: box for box in boxes})
        headings.append((heading, x + width / 2))
        x += width + _COLUMN_GAP
    publishers, events, handlers = placed
    links = [_link(publishers[app], events[event]) for app, event in published]
    links += [_link(events[event], handlers[app]) for event, app in dict.fromkeys(handled)]
    all_boxes = [box for column in placed for box in column.values()]
    return Diagram(
        x - _COLUMN_GAP + 1, _HEADING_HEIGHT + rows * _ROW_HEIGHT, headings, all_boxes, links
    )


def _link(left: Box, right: Box) -> str:
    start, middle = left.x + left.width, right.x - _COLUMN_GAP / 2
    y1, y2 = left.y + _BOX_HEIGHT / 2, right.y + _BOX_HEIGHT / 2
    return (
        f"M{start:.0f},{y1:.0f}C{middle:.0f},{y1:.0f} {middle:.0f},{y2:.0f} {right.x:.0f},{y2:.0f}"
    )
