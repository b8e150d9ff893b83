"""The geometry of the map: publishers, events and the apps that handle them, in three columns."""

from dataclasses import dataclass

from postroad.admin.service_map import Role

_ROW, _BOX, _GAP, _TOP = 46, 32, 150, 30
_LETTER, _PADDING = 7.9, 28


@dataclass
class Box:
    name: str
    is_event: bool
    x: float
    y: float
    width: float
    height: float = _BOX


@dataclass
class Diagram:
    width: float
    height: float
    headings: list[tuple[str, float]]
    boxes: list[Box]
    links: list[str]


def draw(roles: dict[str, Role]) -> Diagram | None:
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
        width = max(map(len, [heading, *names])) * _LETTER + _PADDING
        top = _TOP + (rows - len(names)) * _ROW / 2
        boxes = (
            Box(n, heading == "Event", x, top + at * _ROW, width) for at, n in enumerate(names)
        )
        placed.append({box.name: box for box in boxes})
        headings.append((heading, x + width / 2))
        x += width + _GAP
    publishers, events, handlers = placed
    links = [_link(publishers[app], events[event]) for app, event in published]
    links += [_link(events[event], handlers[app]) for event, app in dict.fromkeys(handled)]
    every = [box for column in placed for box in column.values()]
    return Diagram(x - _GAP + 1, _TOP + rows * _ROW, headings, every, links)


def _link(left: Box, right: Box) -> str:
    start, middle = left.x + left.width, right.x - _GAP / 2
    y1, y2 = left.y + _BOX / 2, right.y + _BOX / 2
    return (
        f"M{start:.0f},{y1:.0f}C{middle:.0f},{y1:.0f} {middle:.0f},{y2:.0f} {right.x:.0f},{y2:.0f}"
    )
