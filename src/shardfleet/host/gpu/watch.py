"""GPU readings that are always at hand, however slow or sick the driver is."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from shardfleet.host.gpu.identity import is_made_up
from shardfleet.host.gpu.probe import read_gpus
from shardfleet.spec.errors import DriverError
from shardfleet.spec.gpu import Gpu

PROBE_TIMEOUT = 10.0
_DRIVER_START = 60.0  # without persistence mode, each card takes seconds
_FAILURES_UNTIL_DOWN = 3
_INTERVALS_UNTIL_OLD = 5
_LEAST_SECONDS_UNTIL_OLD = 2.0
_IDENTITY = {"uuid", "index", "vendor", "up", "name", "driver", "compute_capability"}


class GpuWatcher:
    def __init__(self, interval: float = 2.0, probe: Callable[[], list[Gpu]] = read_gpus) -> None:
        self._interval = interval
        self._probe = probe
        self._old_after = max(_INTERVALS_UNTIL_OLD * interval, _LEAST_SECONDS_UNTIL_OLD)
        self._changed = threading.Condition()
        self._reading: tuple[list[Gpu], float] = ([], 0.0)  # the cards, and when they were read
        self._begun = self._finished = self._wanted = 0  # probes
        self._started = self._stopped = False
        self._unconfirmed = 0  # probes in a row that some known card did not answer

    def start(self) -> None:
        with self._changed:
            if not self._started:
                self._started = True
                threading.Thread(target=self._watch, name="gpu-watcher", daemon=True).start()

    def stop(self) -> None:
        """Does not wait for a probe, which may never return."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def latest(self) -> list[Gpu]:
        """Return the last reading without blocking. It is empty until the first probe has answered."""
        gpus, read_at = self._reading
        if time.monotonic() - read_at > self._old_after:
            return [unread(gpu) for gpu in gpus]
        return list(gpus)

    def fresh(self, timeout: float) -> list[Gpu]:
        """The cards as of a probe that begins after this call, or `latest()` if that takes too long."""
        self.start()
        with self._changed:
            wanted = self._wanted = self._begun + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._stopped or self._finished >= wanted, timeout)
        return self.latest()

    def certain(self, timeout: float) -> list[Gpu]:
        """Like `fresh`, but a card that does not answer is asked until it does, or counts as down."""
        gpus = self.fresh(timeout)
        for _ in range(_FAILURES_UNTIL_DOWN):
            if 0 < self._unconfirmed < _FAILURES_UNTIL_DOWN:
                gpus = self.fresh(timeout)
        return gpus

    def _watch(self) -> None:
        measured: set[str] = set()
        while not self._stopped:
            with self._changed:
                self._begun += 1
            known, _ = self._reading
            try:
                found = self._probe()
                if not found and not known:
                    break
            except Exception:
                found = []
            found = under_known_names(known, found)
            measured |= {gpu.uuid for gpu in found if gpu.memory_total is not None}
            # A card that once gave its memory, and now does not, is failing.
            answering = [
                gpu for gpu in found if not (gpu.up and gpu.uuid in measured and gpu.memory_total is None)
            ]
            saw_a_known_card = not {gpu.uuid for gpu in known}.isdisjoint(gpu.uuid for gpu in found)
            all_well = len(answering) == len(found) and (saw_a_known_card or not known)
            self._unconfirmed = 0 if all_well else self._unconfirmed + 1
            if not 0 < self._unconfirmed < _FAILURES_UNTIL_DOWN:
                gpus = with_missing_down(known, answering)
            elif saw_a_known_card:
                gpus = with_missing_down(known, found)
            else:
                gpus = [unread(gpu) for gpu in known]
            with self._changed:
                self._reading = gpus, time.monotonic()
                self._finished += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._stopped or self._wanted > self._begun, self._interval)
        self.stop()


def survey_cards(patience: float = _DRIVER_START) -> list[Gpu]:
    """One look at this machine's cards. A driver that fails or hangs raises DriverError."""
    answer: Future[list[Gpu]] = Future()

    def look() -> None:
        try:
            answer.set_result(read_gpus())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=look, name="gpu-survey", daemon=True).start()
    if not wait([answer], patience).done:
        raise DriverError(f"The GPU driver has not answered in {patience:g}s.")
    return answer.result()


def unread(gpu: Gpu, **changes: object) -> Gpu:
    """The card with none of its readings."""
    return Gpu.model_validate(gpu.model_dump(include=_IDENTITY) | changes)


def under_known_names(known: Sequence[Gpu], found: Sequence[Gpu]) -> list[Gpu]:
    """Give a card that cannot tell its UUID just now the UUID that was last seen at its index."""
    present = {gpu.uuid for gpu in found}
    familiar = {gpu.uuid for gpu in known}
    strayed = [gpu for gpu in known if gpu.uuid not in present]
    gpus = []
    for gpu in found:
        before = [old for old in strayed if old.index == gpu.index]
        if not before or gpu.uuid in familiar or not is_made_up(gpu.uuid):
            gpus.append(gpu)
        elif gpu.up:
            gpus.append(gpu.model_copy(update={"uuid": before[0].uuid}))
        else:
            gpus += [unread(old, up=False) for old in before]
    return gpus


def with_missing_down(known: Sequence[Gpu], found: Sequence[Gpu]) -> list[Gpu]:
    present = {gpu.uuid for gpu in found}
    missing = [unread(gpu, up=False) for gpu in known if gpu.uuid not in present]
    return sorted([*found, *missing], key=lambda gpu: gpu.index)
