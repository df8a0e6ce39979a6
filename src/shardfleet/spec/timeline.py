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
    """Builds a consumer's own lane. Each time that there are too many points, every other one is dropped."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._began = 0.0
        self._noted = 0.0
        self._gpu_busy = 0.0
        self._gpu_watched = 0.0
        self._step = 1.0  # seconds between points
        self._sent = -math.inf

    def note(
        self, now: float, done: int, seconds: Mapping[str, float], cards: Sequence[Gpu], *, is_last: bool
    ) -> list[Point] | None:
        """Returns the whole lane whenever it is worth sending again."""
        if not self._points:
            self._began = self._noted = now
        uses = [card.utilization for card in cards if card.utilization is not None]
        if uses:
            self._gpu_watched += now - self._noted
            self._gpu_busy += (now - self._noted) * sum(uses) / len(uses)
        self._noted = now
        point = Point(
            round(now - self._began, 2),
            done,
            tuple(round(seconds.get(activity, 0), 2) for activity in ACTIVITIES),
            round(self._gpu_busy, 2),
            round(self._gpu_watched, 2),
            _memory_in_use(cards),
        )
        if not self._points or point.at - self._points[-1].at >= self._step:
            if len(self._points) == MOST_POINTS:
                self._points = self._points[::2]
                self._step *= 2
            self._points.append(point)
        if now - self._sent < min(self._step / 2, _LONGEST_UNSENT) and not is_last:
            return None
        self._sent = now
        return [*self._points, point] if point.at > self._points[-1].at else [*self._points]


def _memory_in_use(cards: Sequence[Gpu]) -> float | None:
    used = total = 0
    for card in cards:
        if card.memory_total and card.memory_used is not None:
            used += card.memory_used
            total += card.memory_total
    return round(used / total, 3) if total else None


def spans_of(lane: Lane) -> Iterator[TimeSpan]:
    """What happened between each point and the next."""
    since = lane.since
    for before, after in pairwise(lane.points):
        spent = [
            max(late - early, 0) for early, late in zip(before.activities, after.activities, strict=False)
        ]
        spent += [0] * (len(ACTIVITIES) - len(spent))  # a lane may be older than an activity
        whole = sum(spent) or 1
        watched = after.gpu_watched - before.gpu_watched
        yield TimeSpan(
            start=since + before.at,
            end=since + after.at,
            done=after.done - before.done,
            shares=tuple(seconds / whole for seconds in spent),
            gpu_use=min((after.gpu_busy - before.gpu_busy) / watched, 1) if watched > 0 else None,
            memory=after.memory,
        )


def joined(earlier: Timeline | None, later: Timeline) -> Timeline:
    """Both as one, since servers that were started afresh know nothing of the consumers before them."""
    earlier = earlier or Timeline()
    lanes = {lane.consumer: lane for lane in [*earlier.lanes, *later.lanes]}
    newest = sorted(lanes.values(), key=lambda lane: lane.until)[-MOST_LANES:]
    return Timeline(lanes=newest, slowest=later.slowest or earlier.slowest)


def since_last_break(lanes: Sequence[Lane]) -> list[Lane]:
    """The lanes since the last long break. A run that was resumed a day later would be drawn as two slivers."""
    kept: list[Lane] = []
    began = math.inf
    for lane in sorted((lane for lane in lanes if len(lane.points) > 1), key=lambda lane: -lane.until):
        if kept and began - lane.until > max(_SHORTEST_BREAK, kept[0].until - began):
            break
        kept.append(lane)
        began = min(began, lane.since)
    return kept


def coarsened(lanes: Sequence[Lane], most: int) -> list[Lane]:
    """The lanes with about `most` points in all. Each lane keeps its ends, and so its totals."""
    step = math.ceil(sum(len(lane.points) for lane in lanes) / most)
    return [lane.model_copy(update={"points": [*lane.points[:-1:step], lane.points[-1]]}) for lane in lanes]


def throughput(spans: Sequence[TimeSpan], start: float, end: float, bins: int) -> list[float]:
    """Shards a second, in each of so many equal parts of the time."""
    width = (end - start) / bins
    done = [0.0] * bins
    for span in spans:
        first = (span.start - start) / width
        last = (span.end - start) / width
        if last <= first:
            continue
        for number in range(max(int(first), 0), min(math.ceil(last), bins)):
            overlap = min(last, number + 1) - max(first, number)
            done[number] += span.done * overlap / (last - first)
    return [amount / width for amount in done]
