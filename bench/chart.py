"""Draws the figures that compare two times, as an SVG bar chart."""

from html import escape

from bench.figures import Result

WIDTH, LEFT, BARS, ROW = 760, 110, 440, 20
OURS, THEIRS, INK = "#1f77b4", "#b0b0b0", "#222"


def svg(results: list[Result]) -> str:
    """Each pair has its own scale. A bar is the median, and the line reaches the 99th percentile."""
    parts, top = [], 10
    for figure in (figure for result in results for figure in result.figures if len(figure.spreads) == 2):
        scale = BARS / max(spread.p99 for spread in figure.spreads.values())
        title = escape(f"{figure.label}: {figure.value:.3g} {figure.unit}")
        parts.append(f'<text x="10" y="{top + 14}" font-weight="bold">{title}</text>')
        for place, (name, spread) in enumerate(figure.spreads.items()):
            top += ROW
            words = f"{spread.median:.1f} {spread.unit}, p99 {spread.p99:.1f}"
            parts += [
                f'<text x="10" y="{top + 13}">{escape(name)}</text>',
                f'<path d="M{LEFT} {top + 9}h{spread.p99 * scale:.1f}" stroke="{INK}"/>',
                f'<rect x="{LEFT}" y="{top + 2}" width="{spread.median * scale:.1f}" height="14" '
                f'fill="{THEIRS if place else OURS}"/>',
                f'<text x="{LEFT + spread.p99 * scale + 8:.0f}" y="{top + 13}">{words}</text>',
            ]
        top += 2 * ROW - 8
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" '
    head += f'font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
