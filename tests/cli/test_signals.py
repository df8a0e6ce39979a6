"""A request to stop is never lost."""

import subprocess
import sys

import pytest

IN_A_FINALISER = """
import signal, sys, threading
from shardfleet.cli.signals import unwind_on_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(getattr(signal, sys.argv[1]))

unwind_on_signals()
try:
    Garbage()
    threading.Event().wait(30)
except KeyboardInterrupt as stop:
    print(type(stop).__name__)
"""


@pytest.mark.parametrize(
    ("name", "raised"),
    [("SIGINT", "KeyboardInterrupt"), ("SIGTERM", "TerminatedError"), ("SIGUSR1", "TerminatedError")],
)
def test_a_signal_that_strikes_inside_a_finaliser_still_stops_the_command(name, raised):
    done = subprocess.run([sys.executable, "-c", IN_A_FINALISER, name], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (raised, "")
