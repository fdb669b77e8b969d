"""Draws times as bars, with a panel for each shape or phase."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from wgpu_ep.bench.contenders import OURS
from wgpu_ep.bench.timing import Timing
from wgpu_ep.errors import InputError

_OUR_COLOUR, _PEER_COLOUR, _INK = "#1f6fd0", "#aab1ba", "#30343a"


def require_drawable(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib: install wgpu-ep with its extra 'bench'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"the plot {path} must be a .png, .svg or .pdf file")
    if not path.parent.is_dir():
        raise InputError(f"the plot {path} is in a folder that does not exist")


def draw(path: Path, title: str, panels: Mapping[str, Mapping[str, Timing | None]]) -> None:
    """Each panel has a time for each contender, ours first, and a scale of its own."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    height = 0.8 + sum(0.75 + 0.27 * len(panel) for panel in panels.values())
    # File names are data, and a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(9, height), layout="constrained")
        figure.suptitle(title, fontsize=10)
        column = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, (heading, panel) in zip(column, panels.items(), strict=True):
            ours = next(iter(panel.values()))
            longest = max((each.high_ms for each in panel.values() if each), default=1.0)
            for place, (name, timing) in enumerate(panel.items()):
                end, note = 0.0, "not timed"
                if timing:
                    colour = _OUR_COLOUR if name.startswith(OURS) else _PEER_COLOUR
                    axes.barh(place, timing.median_ms, 0.7, color=colour)
                    axes.plot([timing.low_ms, timing.high_ms], [place] * 2, color=_INK, lw=1)
                    end, note = timing.high_ms, f"{timing.median_ms:,.2f} ms"
                    if ours and place:
                        note += f"  ({timing.median_ms / ours.median_ms:.2f}x)"
                axes.text(end + longest / 100, place, note, va="center", color=_INK)
            axes.set_yticks(range(len(panel)), list(panel))
            axes.set(xlim=(0, 1.3 * longest), ylim=(len(panel) - 0.4, -0.6))
            axes.set_title(heading, loc="left", fontweight="bold", fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
        column[-1].set_xlabel("milliseconds: median, with a line between the quartiles")
        figure.savefig(path, dpi=150)
