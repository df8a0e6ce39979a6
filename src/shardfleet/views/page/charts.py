"""The page's pictures, as SVG that stretches to its box."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from shardfleet.spec.busy import ACTIVITIES
from shardfleet.spec.timeline import TimeSpan
from shardfleet.views.page.markup import Html, tag

_WIDTH, _HEIGHT = 1000, 100


def _picture(kind: str, label: str, *shapes: Iterable[Html]) -> Html:
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return tag(f"svg.{kind}", shapes, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)


def bar(parts: Mapping[str, float], whole: float, label: str) -> Html:
    """Each part's name is its colour."""
    shapes, left = [], 0.0
    for name, amount in parts.items():
        width = _WIDTH * amount / whole if whole else 0
        shapes.append(tag(f"rect.{name}", x=round(left, 1), width=round(width, 1), height=_HEIGHT))
        left += width
    return _picture("bar", label, shapes)


def area(values: Sequence[float], top: float, label: str) -> Html:
    heights = [round(_HEIGHT * (1 - value / top), 1) for value in values]
    step = _WIDTH / len(values)
    middles = " ".join(f"{(number + 0.5) * step:.0f},{height}" for number, height in enumerate(heights))
    line = f"M0,{heights[0]} {middles} {_WIDTH},{heights[-1]}"
    return _picture(
        "area",
        label,
        [tag("path.grid", d=f"M0,0H{_WIDTH}M0,{_HEIGHT / 2}H{_WIDTH}")],
        [tag("path.under", d=f"{line} V{_HEIGHT}H0Z"), tag("path.line", d=line)],
    )


def _steps(spans: Sequence[TimeSpan], values: Iterable[float | None], x_of: Callable[[float], int]) -> str:
    """A line that holds each value for its span, with a gap where there is none."""
    words: list[str] = []
    last = None
    for span, value in zip(spans, values, strict=True):
        y = None if value is None else round(_HEIGHT * (1 - value))
        if y is not None:
            if y == last:
                words.pop()
            else:
                words.append(f"M{x_of(span.start)},{y}" if last is None else f"V{y}")
            words.append(f"H{x_of(span.end)}")
        last = y
    return "".join(words)


def lane(spans: Sequence[TimeSpan], start: float, end: float) -> list[Html]:
    """What a consumer's time went to, and below that its GPUs' use and memory, if they were read."""

    def x_of(at: float) -> int:
        return round(_WIDTH * (at - start) / (end - start))

    floor = f"V{_HEIGHT}H{x_of(spans[0].start)}Z"
    layers = [tag("path.loading", d=_steps(spans, [1] * len(spans), x_of) + floor)]
    for number in reversed(range(len(ACTIVITIES))):  # each is drawn over the one that is stacked on it
        if any(span.shares[number] for span in spans):
            heights = (sum(span.shares[: number + 1]) for span in spans)
            layers.append(tag(f"path.{ACTIVITIES[number]}", d=_steps(spans, heights, x_of) + floor))
    pictures = [_picture("lane", "What its time went to", layers)]
    use = _steps(spans, (span.gpu_use for span in spans), x_of)
    memory = _steps(spans, (span.memory for span in spans), x_of)
    if use or memory:
        lines = [tag("path.use", d=use), tag("path.memory", d=memory)]
        pictures.append(_picture("gpu", "Its GPU's use and memory", lines))
    return pictures
