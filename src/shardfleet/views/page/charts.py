"""The page's charts, as SVG that stretches to fill its box."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import htpy as h

from shardfleet.spec.busy import ACTIVITIES
from shardfleet.spec.timeline import TimeSpan

_WIDTH, _HEIGHT = 1000, 100


def _svg(kind: str, label: str) -> h.Element:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return h.svg(class_=kind, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)


def bar(parts: Mapping[str, float], whole: float, label: str) -> h.Element:
    """Draw a stacked bar. Each part's name is the CSS class that colours it."""
    shapes = []
    left = 0.0
    for name, amount in parts.items():
        width = _WIDTH * amount / whole if whole else 0
        shapes.append(h.rect(class_=name, x=str(round(left, 1)), width=str(round(width, 1)), height=_HEIGHT))
        left += width
    return _svg("bar", label)[shapes]


def area(values: Sequence[float], top: float, label: str) -> h.Element:
    heights = [round(_HEIGHT * (1 - value / top), 1) for value in values]
    step = _WIDTH / len(values)
    middles = " ".join(f"{(number + 0.5) * step:.0f},{height}" for number, height in enumerate(heights))
    line = f"M0,{heights[0]} {middles} {_WIDTH},{heights[-1]}"
    return _svg("area", label)[
        h.path(".grid", d=f"M0,0H{_WIDTH}M0,{_HEIGHT / 2}H{_WIDTH}"),
        h.path(".under", d=f"{line} V{_HEIGHT}H0Z"),
        h.path(".line", d=line),
    ]


def _steps(spans: Sequence[TimeSpan], values: Iterable[float | None], x_of: Callable[[float], int]) -> str:
    """Return an SVG path that holds each value for its span, with a gap where the value is None."""
    commands: list[str] = []
    last_y = None
    for span, value in zip(spans, values, strict=True):
        if value is None:
            last_y = None
            continue
        y = round(_HEIGHT * (1 - value))
        if last_y is None:
            commands.append(f"M{x_of(span.start)},{y}")
        elif y == last_y:
            commands.pop()  # one longer line replaces the last
        else:
            commands.append(f"V{y}")
        commands.append(f"H{x_of(span.end)}")
        last_y = y
    return "".join(commands)


def lane(spans: Sequence[TimeSpan], start: float, end: float) -> list[h.Element]:
    """Draw how a consumer spent its time and, if they were read, its GPUs' use and memory."""

    def x_of(at: float) -> int:
        return round(_WIDTH * (at - start) / (end - start))

    floor = f"V{_HEIGHT}H{x_of(spans[0].start)}Z"
    layers = [h.path(".loading", d=_steps(spans, [1] * len(spans), x_of) + floor)]
    for number in reversed(range(len(ACTIVITIES))):  # each is drawn over the one that is stacked on it
        if any(span.shares[number] for span in spans):
            heights = (sum(span.shares[: number + 1]) for span in spans)
            layers.append(h.path(class_=ACTIVITIES[number], d=_steps(spans, heights, x_of) + floor))
    pictures = [_svg("lane", "What its time went to")[layers]]
    use = _steps(spans, (span.gpu_use for span in spans), x_of)
    memory = _steps(spans, (span.memory for span in spans), x_of)
    if use or memory:
        lines = [h.path(".use", d=use), h.path(".memory", d=memory)]
        pictures.append(_svg("gpu", "Its GPU's use and memory")[lines])
    return pictures
