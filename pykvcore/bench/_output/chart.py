"""A report as an SVG chart: bars for rows, and a dot for each draw of a survey."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape

from pykvcore.bench._hardware import system
from pykvcore.bench._harness.records import Result, Spread
from pykvcore.bench._output.report import Report
from pykvcore.bench._output.tables import figure

WIDTH, MARGIN, BARS_LEFT, BARS_WIDTH = 900, 16, 190, 420
BAR_HEIGHT, BAR_PITCH, GROUP_GAP = 11, 14, 9
STRIP_WIDTH, STRIP_HEIGHT, STRIP_LANES, DOT_RADIUS = 660, 44, 9, 3
OURS, PEER, GUIDE, INK = "#1f6fb2", "#e39b3b", "#c4c9cf", "#1c2128"
CAPTIONS = {
    "rows": "Speed, each row to its own scale: longer is faster. Blue is pykvcore, orange the best peer.",
    "sweep": "Time divided by work, each row to its own scale: level bars mean linear growth.",
    "survey": "A dot for each random workload: right is faster. Black is the mean, orange the limit or peer.",
}


@dataclass
class Bar:
    length: float  # in any unit that its group shares
    colour: str
    label: str


def _row_bars(result: Result) -> list[Bar]:
    """Speeds, so that longer is better."""
    assert result.time_us
    label = f"{figure(result.time_us)} µs"
    if result.speedup:
        label += f", {result.speedup:.2f}x the peer"
    bars = [Bar(1 / result.time_us, OURS, label)]
    if (peer := result.best_peer) and peer.time_us:
        bars.append(Bar(1 / peer.time_us, PEER, f"{peer.name} {figure(peer.time_us)} µs"))
    if result.share:
        label = f"{result.limit} limit (we reach {result.share:.0%})"
        bars.append(Bar(1 / result.time_us / result.share, GUIDE, label))
    return bars


def _groups(report: Report, results: list[Result]) -> dict[str, list[Bar]]:
    measured = [result for result in results if result.measured]
    if report.kind == "rows":
        return {result.name: _row_bars(result) for result in measured}
    groups: dict[str, list[Bar]] = {}
    for result in measured:
        assert result.time_us
        label = f"{result.scale}x the work: {figure(result.time_us)} µs"
        if result.extra_bytes is not None:
            label += f", {figure(result.extra_bytes / 2**20)} MiB extra"
        groups.setdefault(result.name, []).append(Bar(result.time_us / result.scale, OURS, label))
    return groups


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _strip(spread: Spread, top: int) -> list[str]:
    """The draws along an axis from 0, with lines at 1 and at the geometric mean."""
    full = max(1.1, *spread.scores.values())
    bottom = top + STRIP_HEIGHT

    def x(score: float) -> float:
        return BARS_LEFT + STRIP_WIDTH * score / full

    def line(score: float, colour: str) -> str:
        return f'<path d="M{x(score):.1f} {top}V{bottom}" stroke="{colour}" stroke-width="2"/>'

    size = f'width="{STRIP_WIDTH}" height="{STRIP_HEIGHT}"'
    shapes = [f'<rect x="{BARS_LEFT}" y="{top}" {size} fill="{GUIDE}" opacity="0.3"/>', line(1, PEER)]
    for rank, (name, score) in enumerate(spread.scores.items()):
        y = top + STRIP_HEIGHT * (rank % STRIP_LANES + 1) / (STRIP_LANES + 1)
        dot = f'cx="{x(score):.1f}" cy="{y:.1f}" r="{DOT_RADIUS}" fill="{OURS}" opacity="0.7"'
        shapes.append(f"<circle {dot}><title>{escape(name)}: {spread.show(score)}</title></circle>")
    one = "the limit" if spread.score == "share" else "the best peer"
    ticks = [_text(x(at), bottom + 14, label, 'text-anchor="middle"') for at, label in ((0, "0"), (1, one))]
    figures = f"mean {spread.show(spread.mean)}", f"worst {spread.show(spread.worst)}"
    labels = [
        _text(BARS_LEFT - 10, top + 18 + 16 * place, label, 'text-anchor="end"')
        for place, label in enumerate(figures)
    ]
    return [*shapes, line(spread.mean, INK), *ticks, *labels]


def draw(report: Report) -> str:
    title = system.headline(report.machine)
    caption = CAPTIONS[report.kind]
    shapes = [_text(MARGIN, 26, title, 'font-size="15" font-weight="bold"'), _text(MARGIN, 46, caption)]
    y = 56
    for family, results in report.by_family().items():
        spread = report.spreads.get(family)
        groups = {} if report.kind == "survey" else _groups(report, results)
        if groups or spread:
            shapes.append(_text(MARGIN, y + 18, family, 'font-size="14" font-weight="bold"'))
            y += 26
        if spread:
            shapes += _strip(spread, y)
            y += STRIP_HEIGHT + BAR_PITCH + GROUP_GAP
        for name, bars in groups.items():
            shapes.append(_text(BARS_LEFT - 10, y + BAR_HEIGHT - 1, name, 'text-anchor="end"'))
            longest = max(bar.length for bar in bars)
            for bar in bars:
                width = max(1.0, BARS_WIDTH * bar.length / longest)
                size = f'width="{width:.1f}" height="{BAR_HEIGHT}"'
                shapes.append(f'<rect x="{BARS_LEFT}" y="{y}" {size} fill="{bar.colour}"/>')
                shapes.append(_text(BARS_LEFT + width + 6, y + BAR_HEIGHT - 1, bar.label, 'font-size="11"'))
                y += BAR_PITCH
            y += GROUP_GAP
    height = y + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
            f"<title>{escape(title)}</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
