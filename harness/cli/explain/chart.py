"""Memory over one step, as an SVG image."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from xml.sax.saxutils import escape

from fsdp_conformance.harness.cli.explain.data import Usage, in_bytes

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 740, 70, 360
_COLOURS = ("#0072b2", "#d55e00")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    shown = "".join(each if each.isprintable() else "?" for each in text)
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(shown)}</text>'


def chart(title: str, usages: Mapping[str, Usage]) -> str:
    """A line for each usage. Time is counted in layers, and each phase gets the same width."""
    top = 1.05 * max(usage.peak for usage in usages.values())
    phases = [phase for phase, _ in groupby(s[0] for s in next(iter(usages.values())).timeline)]
    span = (_RIGHT - _LEFT) / len(phases)

    def height(count: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * count / top

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append(_text(_LEFT, 26, title, 'font-size="15" font-weight="bold"'))
    for step in range(5):
        y = height(count := top * step / 4.2)
        parts.append(f'<path d="M{_LEFT} {y:.0f}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y + 4, in_bytes(count), 'text-anchor="end"'))
    for index, phase in enumerate(phases):
        x = _LEFT + index * span
        parts.append(f'<path d="M{x:.0f} {_TOP}V{_BOTTOM}" stroke="#bbb"/>')
        parts.append(_text(x + span / 2, _BOTTOM + 22, phase, 'text-anchor="middle"'))
    for line, ((name, usage), colour) in enumerate(zip(usages.items(), _COLOURS, strict=False)):
        points = []
        for index, (_, group) in enumerate(groupby(usage.timeline, lambda sample: sample[0])):
            peaks = [peak for _, peak, _ in group]
            for place, peak in enumerate(peaks):
                for edge in (place, place + 1):
                    x = _LEFT + (index + edge / len(peaks)) * span
                    points.append(f"{x:.1f},{height(peak):.1f}")
        stroke = f'fill="none" stroke="{colour}" stroke-width="2"'
        parts.append(f'<polyline points="{" ".join(points)}" {stroke}/>')
        label = f"{name}: peak {in_bytes(usage.peak)}"
        parts.append(_text(_LEFT + 330 * line, 52, label, f'fill="{colour}" font-weight="bold"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
    )
