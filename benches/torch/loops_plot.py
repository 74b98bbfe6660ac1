"""Each loop's speed-up over its peer, as SVG."""

import math
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

# By loop, and then by mode, the speed-up.
Family = dict[str, dict[str, float]]


class Marker(NamedTuple):
    colour: str
    # A path around the point.
    outline: str


# The plot has no background, and these colours stand out from both white and black.
INK = "#757d88"
MODES = {
    "Forward": Marker("#2f81f7", "m-4.5 0 a4.5 4.5 0 1 0 9 0 a4.5 4.5 0 1 0 -9 0"),
    "Training": Marker("#d9730d", "m0 -5.5 l5.5 5.5 l-5.5 5.5 l-5.5 -5.5 z"),
}
TITLE = "Speed-up of wavefold.scan over torch.compile with a CUDA graph"
WIDTH, HEIGHT = 900, 416
# The edges of the area that holds the points.
LEFT, RIGHT, TOP, BOTTOM = 56, 892, 62, 300


class Axis(NamedTuple):
    """A logarithmic one."""

    least: float
    most: float

    def y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(value / self.least) / math.log(self.most / self.least)

    def ticks(self) -> list[float]:
        ticks = (step * 10.0**power for power in range(-3, 5) for step in (1, 3))
        return [tick for tick in ticks if self.least <= tick <= self.most]


def draw(families: dict[str, Family]) -> str:
    values = [
        it for loops in families.values() for modes in loops.values() for it in modes.values() if it > 0
    ]
    axis = Axis(min(1, *values) / 1.3, max(10, *values) * 1.3)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", fill=INK)
    svg.attrib |= {"font-family": "sans-serif", "font-size": "13"}
    _add(svg, "title", TITLE)
    _add(svg, "text", TITLE, x=LEFT, y=20, font_size=16, font_weight="bold")
    for index, mode in enumerate(MODES):
        x = RIGHT - 170 + 95 * index
        _mark(svg, mode, x, 15)
        _add(svg, "text", mode, x=x + 11, y=20)
    for tick in axis.ticks():
        y = axis.y(tick)
        # At 1, a loop is level with its peer.
        _add(svg, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y, stroke=INK, stroke_opacity=1 if tick == 1 else 0.3)
        _add(svg, "text", f"{tick:g}×", x=LEFT - 8, y=y + 4, text_anchor="end")

    # One empty column lies between two families.
    column = (RIGHT - LEFT) / (sum(len(loops) + 1 for loops in families.values()) - 1)
    left: float = LEFT
    for name, loops in families.items():
        width = column * len(loops)
        _add(svg, "rect", x=left, y=TOP, width=width, height=BOTTOM - TOP, fill_opacity=0.08)
        _add(svg, "text", name, x=left + width / 2, y=TOP - 8, text_anchor="middle", font_weight="bold")
        for index, loop in enumerate(sorted(loops, key=lambda loop: -loops[loop]["Forward"])):
            _draw_loop(svg, axis, left + column * (index + 0.5), loop, loops[loop])
        left += width + column
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _draw_loop(svg: Element, axis: Axis, x: float, name: str, speed_ups: dict[str, float]) -> None:
    ys = {mode: axis.y(max(speed_up, axis.least)) for mode, speed_up in speed_ups.items()}
    _add(svg, "line", x1=x, x2=x, y1=BOTTOM, y2=min(ys.values()), stroke=INK, stroke_opacity=0.3)
    for index, (mode, y) in enumerate(ys.items()):
        # Side by side, so that neither hides the other.
        _mark(svg, mode, x + 5 * (index - (len(ys) - 1) / 2), y)
    place = f"translate({x + 4:.1f} {BOTTOM + 10}) rotate(-50)"
    _add(svg, "text", name, transform=place, text_anchor="end", font_size=12)


def _mark(svg: Element, mode: str, x: float, y: float) -> None:
    _add(svg, "path", d=f"M{x:.1f} {y:.1f} {MODES[mode].outline}", fill=MODES[mode].colour)


def _add(svg: Element, tag: str, text: str | None = None, **attributes: str | float) -> None:
    element = SubElement(svg, tag)
    element.text = text
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.4g}")
