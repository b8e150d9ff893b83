"""Drain rates as bars, in SVG."""

_ROW, _LEFT, _LONGEST = 22, 170, 440


def draw(rates):
    """`rates` has, for each backend, the messages a second of each implementation."""
    top = max(rate for each in rates.values() for rate in each.values())
    shapes, y = ['<text x="10" y="20" font-weight="bold">Messages drained a second</text>'], 36
    for backend, implementations in rates.items():
        shapes.append(f'<text x="10" y="{y + 13}" font-weight="bold">{backend}</text>')
        for name, rate in implementations.items():
            width = rate / top * _LONGEST
            colour = {"Postroad": "#3b5bdb", "bare loop": "#dee2e6"}.get(name, "#868e96")
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y + 13}">{round(rate, -2):,.0f}</text>',
            ]
            y += _ROW
        y += _ROW // 2
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y}" font-size="13"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'{head} font-family="sans-serif">', background, *shapes, "</svg>\n"])
