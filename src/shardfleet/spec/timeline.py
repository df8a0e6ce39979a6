"""What each consumer did over time, in a size that does not grow with the run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel

from shardfleet.spec.busy import ACTIVITIES
from shardfleet.spec.gpu import Gpu

MOST_POINTS = 96
MOST_LANES = 512
SLOWEST_KEPT = 10
_LONGEST_UNSENT = 10.0
_SHORTEST_BREAK = 300.0


class Point(NamedTuple):
    """All but `memory` are totals so far, so that dropping a point only makes the line coarser."""

    at: float  # seconds since the consumer began
    done: int
    activities: tuple[float, ...]  # seconds, in the order of ACTIVITIES
    gpu_busy: float  # seconds
    gpu_watched: float
    memory: float | None  # the share of its GPUs' memory in use


class Lane(BaseModel):
    consumer: str
    gpu: str | None = None
    points: list[Point]
    until: float = 0  # the time of the last point, by Redis's clock

    @property
    def since(self) -> float:
        return self.until - self.points[-1].at


class Timeline(BaseModel):
    lanes: list[Lane] = []
    slowest: list[tuple[str, float]] = []  # shards with their seconds, the slowest first


class TimeSpan(NamedTuple):
    start: float
    end: float
    done: int
    shares: tuple[float, ...]  # of ACTIVITIES; all zero while the handler loads
    gpu_use: float | None
    memory: float | None


class LaneRecorder:
    """A consumer's own lane. Its points lie twice as far apart each time that there are too many."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._began = self._noted = self._gpu_busy = self._gpu_watched = 0.0
        self._step, self._sent = 1.0, -math.inf

    def note(
        self, now: float, done: int, seconds: Mapping[str, float], cards: Sequence[Gpu], *, is_last: bool
    ) -> list[Point] | None:
        """Gives the whole lane, whenever it is worth sending again."""
        if not self._points:
            self._began = self._noted = now
        if uses := [card.utilization for card in cards if card.utilization is not None]:
            self._gpu_watched += now - self._noted
            self._gpu_busy += (now - self._noted) * sum(uses) / len(uses)
        self._noted = now
        read = [card for card in cards if card.memory_total and card.memory_used is not None]
        used, total = (
            sum(card.memory_used or 0 for card in read),
            sum(card.memory_total or 0 for card in read),
        )
        point = Point(
            round(now - self._began, 2),
            done,
            tuple(round(seconds.get(what, 0), 2) for what in ACTIVITIES),
            round(self._gpu_busy, 2),
            round(self._gpu_watched, 2),
            round(used / total, 3) if read else None,
        )
        if not self._points or point.at - self._points[-1].at >= self._step:
            if len(self._points) == MOST_POINTS:
                self._points, self._step = self._points[::2], self._step * 2
            self._points.append(point)
        if now - self._sent < min(self._step / 2, _LONGEST_UNSENT) and not is_last:
            return None
        self._sent = now
        return [*self._points, *([point] if point.at > self._points[-1].at else [])]


def spans_of(lane: Lane) -> Iterator[TimeSpan]:
    since = lane.since
    for before, after in pairwise(lane.points):
        spent = [
            max(late - early, 0) for early, late in zip(before.activities, after.activities, strict=False)
        ]
        whole, watched = sum(spent) or 1, after.gpu_watched - before.gpu_watched
        yield TimeSpan(
            since + before.at,
            since + after.at,
            after.done - before.done,
            tuple(seconds / whole for seconds in spent),
            min((after.gpu_busy - before.gpu_busy) / watched, 1) if watched > 0 else None,
            after.memory,
        )


def joined(earlier: Timeline | None, later: Timeline) -> Timeline:
    """Servers that were started afresh know nothing of the consumers before them."""
    lanes = {lane.consumer: lane for lane in [*(earlier.lanes if earlier else ()), *later.lanes]}
    newest = sorted(lanes.values(), key=lambda lane: lane.until)[-MOST_LANES:]
    return Timeline(lanes=newest, slowest=later.slowest or (earlier.slowest if earlier else []))


def since_last_break(lanes: Sequence[Lane]) -> list[Lane]:
    """A run that was resumed a day later would otherwise be drawn as two slivers."""
    kept: list[Lane] = []
    began = math.inf
    for lane in sorted((lane for lane in lanes if len(lane.points) > 1), key=lambda lane: -lane.until):
        if kept and began - lane.until > max(_SHORTEST_BREAK, kept[0].until - began):
            break
        kept.append(lane)
        began = min(began, lane.since)
    return kept


def coarsened(lanes: Sequence[Lane], most: int) -> list[Lane]:
    """With about `most` points in all. Each lane keeps its ends, and so its totals."""
    step = math.ceil(sum(len(lane.points) for lane in lanes) / most)
    return [lane.model_copy(update={"points": [*lane.points[:-1:step], lane.points[-1]]}) for lane in lanes]


def throughput(spans: Sequence[TimeSpan], start: float, end: float, bins: int) -> list[float]:
    """Shards a second, in equal parts of the time."""
    width, done = (end - start) / bins, [0.0] * bins
    for span in spans:
        first, last = (span.start - start) / width, (span.end - start) / width
        for number in range(max(int(first), 0), min(math.ceil(last), bins)) if last > first else ():
            done[number] += span.done * (min(last, number + 1) - max(first, number)) / (last - first)
    return [amount / width for amount in done]
