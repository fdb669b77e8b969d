"""A report as one HTML page, with no script and nothing to fetch."""

import math
from typing import NamedTuple

import jinja2

from wgpu_ep.parity.report import OUTPUT_COLUMNS, NodeCheck, Report, figure

# The plot, in SVG units. Exact values and unmeasurable ones have a lane below and above the axis.
_LEFT, _RIGHT, _TOP, _BOTTOM, _LANE = 64, 944, 44, 284, 26
_DECADES = range(-9, 1)


class _Point(NamedTuple):
    x: float
    y: float
    limit_y: float | None
    check: NodeCheck


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wgpu_ep.parity", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    last = max(len(report.graph) - 1, 1)

    def x(position: int) -> float:
        return round(_LEFT + 12 + (_RIGHT - _LEFT - 24) * position / last, 1)

    def point(check: NodeCheck) -> _Point:
        error = math.inf if check.distance.problem else check.distance.relative_l2
        limit = check.limit.relative_l2
        return _Point(x(check.position), _y(error), _y(limit) if limit else None, check)

    return environment.get_template("page.html.jinja").render(
        report=report,
        columns=OUTPUT_COLUMNS,
        # Faults are drawn last, so that nothing covers them.
        points=sorted(map(point, report.nodes), key=lambda each: not each.check.agrees),
        fault=report.fault and point(report.fault),
        left=_LEFT,
        right=_RIGHT,
        rows=[
            ("exact", _y(0)),
            *((f"1e{decade}" if decade else "1", _y(10.0**decade)) for decade in _DECADES),
            ("broken", _y(math.inf)),
        ],
        ticks=[(at, x(at)) for at in range(0, last + 1, _tick_step(last))],
    )


def _y(error: float) -> float:
    if error in (0, math.inf):
        return _TOP - _LANE if error else _BOTTOM + _LANE
    height = (math.log10(error) - _DECADES[0]) / (len(_DECADES) - 1)
    return round(_BOTTOM - (_BOTTOM - _TOP) * min(max(height, 0), 1), 1)


def _tick_step(last: int) -> int:
    steps = (digit * int(10**power) for power in range(12) for digit in (1, 2, 5))
    return next(step for step in steps if last <= 10 * step)
