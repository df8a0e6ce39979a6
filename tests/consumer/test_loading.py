"""Loads that fail, by kind, against the state machine."""

import pytest

from shardfleet.consumer.machine.load_faults import LoadTrouble, load_trouble
from shardfleet.handler.wire import LoadFailed
from shardfleet.spec.gpu import Gpu
from tests.consumer.world import World

BUSY = "requests.exceptions.HTTPError: 429 Client Error: Too Many Requests for url: https://example.invalid/w"
REFUSAL = (
    "ValueError: Free memory on device (3.1/79.2 GiB) on startup is less than desired GPU memory utilization"
)


def card(used):
    return Gpu(uuid="GPU-a", index=0, vendor="nvidia", memory_total=100, memory_used=used)


def loading(*errors, cards=(), **keys):
    world = World(2, **keys)
    world.load_errors.extend(errors)
    world.cards = list(cards)
    return world.play(seconds=5000)


@pytest.mark.parametrize(
    ("error", "log", "trouble"),
    [
        (BUSY, "", "NETWORK"),
        ("urllib.error.HTTPError: HTTP Error 503: Service Unavailable", "", "NETWORK"),
        ("httpx.ReadTimeout: The read operation timed out", "", "NETWORK"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "", "NETWORK"),
        ("RuntimeError: HTTP 429", "", "NETWORK"),
        ("urllib.error.HTTPError: HTTP Error 404: Not Found", "", "RECIPE"),
        ("OSError: 401 Client Error: Unauthorized", "", "RECIPE"),
        ('  File "h.py", line 429\n    retry_on(ConnectionError)\nOSError: no weights', "", "RECIPE"),
        ("KeyError: 'model'", "Too Many Requests; retrying", "RECIPE"),
        (REFUSAL, "", "MEMORY"),
        ("RuntimeError: Engine core initialization failed. See root cause above.", REFUSAL, "MEMORY"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "", "MEMORY"),
        ("RuntimeError: Found no NVIDIA driver on your system.", "", "HOST"),
        ("RuntimeError: No CUDA GPUs are available", "", "HOST"),
    ],
)
def test_kinds_of_trouble(error, log, trouble):
    assert (
        load_trouble(LoadFailed(error, "", False, log), killed=False, card_shared=False)
        is LoadTrouble[trouble]
    )


@pytest.mark.parametrize(
    "errors", [[BUSY] * 8, [-9] * 3, [REFUSAL], [-9, BUSY, -15]], ids=lambda e: str(e)[:20]
)
def test_passing_trouble_is_waited_out(errors):
    world = loading(*errors)
    assert world.exit is None and len(world.finished) == 2 and world.loads == len(errors) + 1


def test_a_neighbour_is_waited_for_as_long_as_oom_patience():
    assert len(loading(*[REFUSAL] * 6, cards=[card(90)]).finished) == 2
    world = loading(*[REFUSAL] * 500, cards=[card(90)], oom_patience=300)
    assert world.exit.error.exit_status == 2 and 300 < world.now - 1000 < 450


@pytest.mark.parametrize(
    ("error", "loads", "status"),
    [
        ("OSError: no weights", 1, 2),
        (-9, 4, 2),
        (1, 1, 2),
        (REFUSAL, 2, 2),
        ("RuntimeError: No CUDA GPUs are available", 1, 6),
    ],
)
def test_lasting_trouble_ends_the_consumer(error, loads, status):
    world = loading(*[error] * 9, cards=[card(0)])
    assert (world.loads, world.exit.error.exit_status) == (loads, status) and not world.deliveries


def test_a_network_that_stays_away_is_not_the_recipes_fault():
    assert loading(*[BUSY] * 99, outage_patience=100).exit.error.exit_status == 3


def test_a_slow_load_is_flagged_with_its_stack_and_left_to_go_on():
    world = World(1)
    world.load_errors.append("hang")
    world.play(until=lambda: "a stack" in world.said, seconds=700)
    assert world.now - 1000 > 600 and "loading for 10m" in world.said[0] and world.exit is None
